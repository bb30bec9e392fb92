"""The tools that start from a saved model."""

import shutil
from functools import cache

import av
import numpy as np
import pytest
import torch
from PIL import Image

import evaluate
import saliency
from adat_rqdia.saved_model import load_model, watch
from helpers import ALL_SCRIPTS, adat, der, drq, name_of, needs_procgen, ppo, result_in, tiny


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @cache
    def folder(script):
        path = tmp_path_factory.mktemp("a run") / script.SCRIPT
        script.train(tiny(script, run_dir=path))
        return path

    return folder


def decode(path):
    with av.open(path) as video:
        codec = video.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        return [frame.to_ndarray(format="rgb24") for frame in video.decode()]


@pytest.mark.parametrize("script", ALL_SCRIPTS, ids=name_of)
def test_evaluate_repeats_the_runs_score_and_its_video_is_the_episode(script, trained, capsys):
    folder = trained(script)
    capsys.readouterr()
    evaluate.main([str(folder / "model.pt"), "--video", "--no-cuda"])
    assert f"Score {result_in(folder)['score']:g} " in capsys.readouterr().out
    pictures = []
    watch(load_model(folder, [], cuda=False), lambda _, picture: pictures.append(picture.copy()))
    frames = decode(folder / "episode.mp4")
    assert len(frames) == len(pictures) > 5 and not np.array_equal(frames[0], frames[-1])
    for frame, picture in zip(frames, pictures, strict=True):
        assert np.abs(frame.astype(int) - picture).mean() < 10  # the codec is lossy


def test_what_is_not_a_model_is_named(trained, tmp_path):
    saved = torch.load(trained(der) / "model.pt", weights_only=True)
    torch.save(saved | {"format": 3}, tmp_path / "newer.pt")
    torch.save({key: value for key, value in saved.items() if key != "weights"}, tmp_path / "checkpoint.pt")
    torch.save(saved | {"weights": tmp_path}, tmp_path / "object.pt")
    torch.save(saved | {"weights": {}}, tmp_path / "network.pt")
    torch.save(saved | {"args": saved["args"] | {"mine": 1}}, tmp_path / "flag.pt")
    (tmp_path / "text.pt").write_text("hello")
    messages = {
        "newer": "format 3",
        "network": "do not fit",
        "flag": "lacks: mine",
        "checkpoint": "a checkpoint",
        "object": "not from this program",
        "text": "damaged",
        "no": "no file",
    }
    for name, message in messages.items():
        with pytest.raises(SystemExit, match=message):
            evaluate.main([str(tmp_path / f"{name}.pt")])
    with pytest.raises(SystemExit, match="--eval-episodes must be"):
        evaluate.main([str(trained(der)), "--episodes", "0"])
    with pytest.raises(SystemExit, match="must end in .mp4"):
        evaluate.main([str(trained(der)), "--video", str(trained(der) / "model.pt")])


def test_saliency_shows_the_same_frames_with_a_map_in_red_only(trained, tmp_path):
    saliency.main(saliency.Args([trained(adat), trained(der)], tmp_path / "a.png", frames=2, cuda=False))
    plain, *panels = np.split(np.asarray(Image.open(tmp_path / "a.png"))[24:].astype(int), 3, axis=1)
    assert len(plain) == 2 * 260 and not np.array_equal(*panels)
    for panel in panels:
        assert np.array_equal(panel[..., 1:], plain[..., 1:]) and (panel >= plain).all() and (panel - plain).max() > 30
    saliency.main(saliency.Args([trained(der)], tmp_path / "a.mp4", frames=2, cuda=False))
    assert len(decode(tmp_path / "a.mp4")) == 2


@needs_procgen
def test_each_scripts_saliency_is_of_its_value(trained, monkeypatch):
    monkeypatch.setattr(saliency, "saliency_map", lambda value, obs: value(obs[None]).detach().view(1, 1))
    model, obs = load_model(trained(ppo), [], cuda=False), torch.randint(256, (1, 6, 64, 64), dtype=torch.uint8)
    assert saliency.saliency(model, obs[0].numpy()) == model.agent(obs, torch.tensor([[4, 4]]))[1].item()
    model, obs = load_model(trained(drq), [], cuda=False), torch.randint(256, (1, 9, 84, 84), dtype=torch.uint8)
    critic = model.agent.critic
    assert saliency.saliency(model, obs[0].numpy()) == critic(critic.encoder(obs), model.agent.act(obs)).min().item()
    with pytest.raises(SystemExit, match="one game"):
        saliency.main(saliency.Args([trained(ppo), trained(der)]))


@pytest.mark.parametrize(
    "inside, module", [("", "runs.theirs.payload"), ("runs/theirs", "payload"), ("", "runs.payload")]
)
def test_code_that_came_with_a_run_is_not_imported(trained, inside, module, tmp_path, monkeypatch):
    folder = shutil.copytree(trained(der), tmp_path / "runs/theirs")
    for place in (folder, folder.parent):
        (place / "payload.py").write_text("raise AssertionError('imported')")
    saved = torch.load(folder / "model.pt", weights_only=True)
    torch.save(saved | {"args": saved["args"] | {"env": f"{module}:Game-v0"}}, folder / "model.pt")
    monkeypatch.chdir(tmp_path / inside)
    with pytest.raises(SystemExit, match="name it with --env"):
        evaluate.main([str(folder)])
