"""The tools that start from a saved model."""

import shutil
import subprocess
from functools import cache

import av
import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image

import evaluate
import saliency
from adat_rqdia.models import load_model
from adat_rqdia.play import KINDS, watch
from adat_rqdia.scripts import load_script
from helpers import (
    ALL_SCRIPTS,
    CATCH,
    OBS_SHAPE,
    ROOT,
    adat,
    der,
    drq,
    edited,
    images,
    name_of,
    needs_procgen,
    ppo,
    register,
    result_in,
    tiny,
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @cache
    def folder(script):
        path = tmp_path_factory.mktemp("a run") / script.SCRIPT
        script.train(tiny(script, run_dir=path))
        return path

    return folder


def words(*items):
    return [*map(str, items), "--no-cuda"]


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
    watch(load_model(folder, cuda=False), lambda _, picture: pictures.append(picture.copy()))
    frames = decode(folder / "episode.mp4")
    assert len(frames) == len(pictures) > 5 and not np.array_equal(frames[0], frames[-1])
    for frame, picture in zip(frames, pictures, strict=True):
        assert np.abs(frame.astype(int) - picture).mean() < 10  # the codec is lossy


def test_what_is_not_a_model_is_named(trained, tmp_path):
    saved = torch.load(trained(der) / "model.pt", weights_only=True)
    torch.save(saved | {"format": 4}, tmp_path / "newer.pt")
    torch.save({key: value for key, value in saved.items() if key != "weights"}, tmp_path / "checkpoint.pt")
    torch.save(saved | {"weights": tmp_path}, tmp_path / "object.pt")
    torch.save(saved | {"weights": {}}, tmp_path / "network.pt")
    torch.save(saved | {"args": saved["args"] | {"mine": 1}}, tmp_path / "flag.pt")
    (tmp_path / "text.pt").write_text("hello")
    messages = {
        "newer": "format 4",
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
    with pytest.raises(SystemExit, match="eval_episodes"):
        evaluate.main([str(trained(der)), "--episodes", "0"])
    with pytest.raises(SystemExit, match="must end in .mp4"):
        evaluate.main([str(trained(der)), "--video", str(trained(der) / "model.pt")])


def test_saliency_shows_the_same_frames_with_a_map_in_red_only(trained, tmp_path):
    saliency.main(words(trained(adat), trained(der), "--out", tmp_path / "a.png", "--frames", 2))
    plain, *panels = np.split(np.asarray(Image.open(tmp_path / "a.png"))[24:].astype(int), 3, axis=1)
    assert len(plain) == 2 * 260 and not np.array_equal(*panels)
    for panel in panels:
        assert (
            np.array_equal(panel[..., 1:], plain[..., 1:])
            and (panel >= plain).all()
            and (panel - plain).max() > 30
        )
    saliency.main(words(trained(der), "--out", tmp_path / "a.mp4", "--frames", 2))
    assert len(decode(tmp_path / "a.mp4")) == 2


@needs_procgen
def test_each_scripts_saliency_is_of_its_value(trained):
    for script in (ppo, drq, der):
        agent, obs = load_model(trained(script), cuda=False).agent, images(1, *OBS_SHAPE[script])
        if script is ppo:
            expected = agent(obs, torch.tensor([[4, 4]]))[1]
        elif script is drq:
            expected = agent.critic(agent.critic.encoder(obs), agent.act(obs)).min()
        else:
            expected = agent.online.q_values(agent.online(obs))[0, agent.act(obs)]
        assert KINDS[script.SCRIPT].value(agent, obs) == expected
    with pytest.raises(SystemExit, match="one game"):
        saliency.main(words(trained(ppo), trained(der)))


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
    with pytest.raises(SystemExit, match="Name it with --env"):
        evaluate.main([str(folder)])


def test_a_model_of_edited_code_is_refused_with_a_command_that_works(tmp_path):
    copy = load_script(
        edited(
            der, tmp_path / "my idea.py", "NoisyLinear(d, 256), nn.ReLU()", "NoisyLinear(d, 256), nn.Tanh()"
        )
    )
    score = copy.train(copy.Args(**CATCH | {"eval_episodes": 30}, run_dir=tmp_path / "it's a run"))
    edited(der, tmp_path / "my idea.py")
    with pytest.raises(SystemExit, match="other code") as refusal:
        evaluate.main([str(tmp_path / "it's a run"), "--script", str(tmp_path / "my idea.py")])
    command = refusal.value.code.splitlines()[-1]
    assert f"Score {score:g} " in subprocess.check_output(command, shell=True, cwd=ROOT, text=True)


@pytest.mark.parametrize("script", [ppo, der], ids=name_of)
@pytest.mark.parametrize("channels", [1, 3, 6])
def test_a_video_of_a_users_game_shows_every_channel(script, channels, tmp_path):
    class Stripes(gym.Env):
        observation_space = gym.spaces.Box(0, 255, (12, 12, channels), np.uint8)
        action_space = gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return np.tile(255 * np.eye(channels, dtype=np.uint8).repeat(12 // channels, 0), (12, 1, 1)), {}

        def step(self, action):
            return self.reset()[0], 0, True, False, {}

    script.train(tiny(script, env=register("Stripes-v0", Stripes), total_timesteps=16, run_dir=tmp_path))
    evaluate.main(words(tmp_path, "--video"))
    (frame,) = decode(tmp_path / "episode.mp4")
    middles = frame[5, ((np.arange(channels) + 0.5) / channels * len(frame)).astype(int)]
    assert middles.max(1).min() > 200 and len(np.unique(middles // 128, axis=0)) == channels
