"""The tools that start from a saved model, and the benchmark."""

import json
from functools import cache

import cv2
import numpy as np
import pytest
import torch
from helpers import ALL_SCRIPTS, adat, der, drq, name_of, needs_procgen, ppo, tiny
from PIL import Image

import benchmark
import evaluate
import models
import saliency
from benchmark_cases import CASES


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @cache
    def folder(script):
        path = tmp_path_factory.mktemp("a run") / script.SCRIPT
        script.train(tiny(script, run_dir=path))
        return path

    return folder


def decode(path):
    video, frames = cv2.VideoCapture(str(path)), []
    while (frame := video.read()[1]) is not None:
        frames.append(frame[..., ::-1])
    return frames


@pytest.mark.parametrize("script", ALL_SCRIPTS, ids=name_of)
def test_evaluate_repeats_the_runs_score_and_its_video_is_the_episode(script, trained, capsys):
    folder = trained(script)
    capsys.readouterr()
    evaluate.main([str(folder / "model.pt"), "--video", "--no-cuda"])
    assert f"Score {json.loads((folder / 'result.json').read_text())['score']:g} " in capsys.readouterr().out
    pictures = [picture.copy() for _, picture in models.watch(models.load_model(folder, cuda=False))]
    frames = decode(folder / "episode.mp4")
    assert len(frames) == len(pictures) > 5 and not np.array_equal(frames[0], frames[-1])
    for frame, picture in zip(frames, pictures, strict=True):
        assert np.abs(frame.astype(int) - picture).mean() < 10  # the codec is lossy


def test_what_is_not_a_model_is_named(trained, tmp_path):
    saved = torch.load(trained(der) / "model.pt", weights_only=True)
    torch.save(saved | {"format": 2}, tmp_path / "newer.pt")
    torch.save({key: value for key, value in saved.items() if key != "weights"}, tmp_path / "checkpoint.pt")
    torch.save(saved | {"weights": tmp_path}, tmp_path / "object.pt")
    torch.save(saved | {"weights": {}}, tmp_path / "network.pt")
    torch.save(saved | {"args": saved["args"] | {"mine": 1}}, tmp_path / "flag.pt")
    (tmp_path / "text.pt").write_text("hello")
    messages = {
        "newer": "format 2",
        "network": "do not fit",
        "flag": "lacks: mine",
        "checkpoint": "a checkpoint",
        "object": "not a model",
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
def test_procgens_saliency_is_of_its_value_on_the_centred_frame(trained, monkeypatch):
    model, obs = (
        models.load_model(trained(ppo), cuda=False),
        np.random.default_rng(0).integers(256, size=(6, 64, 64), dtype=np.uint8),
    )
    monkeypatch.setattr(ppo, "saliency_map", lambda value, obs: value(obs[None]).detach())
    assert saliency.saliency(model, obs) == model.agent.act(torch.from_numpy(obs)[None], torch.Generator())[2].numpy()
    with pytest.raises(SystemExit, match="one game"):
        saliency.main(saliency.Args([trained(ppo), trained(der)]))
    with pytest.raises(SystemExit, match="Procgen and Atari"):
        saliency.main(saliency.Args([trained(drq)]))


def needed_flops(case):
    """By arithmetic: 2 a multiply-add. Training is three passes, less the first layer's gradient for its input."""
    if case.startswith("drq"):  # two updates at batch 2
        first, trunk = 41**2 * 81 * 32, 39200 * 50
        convs, q, pi = first + (39**2 + 37**2 + 35**2) * 288 * 32, 2 * 1024 * (56 + 1024 + 1), 1024 * (50 + 1024 + 12)
        critic = 4 * (2 * (convs + trunk) + pi + q + 3 * (convs + trunk + q) - first) + 8 * 3 * q * ("rqdia" in case)
        return 2 * (2 * critic + 2 * (convs + 3 * trunk + 3 * pi + 2 * q))
    if case.startswith("ppo"):  # a minibatch of 2
        first = 72**2 * 54 * 16
        encoder = first + 36**2 * 144 * (4 * 16 + 32) + 18**2 * 288 * 32 * 5 + 9**2 * 288 * 32 * 4 + 2592 * 50
        return 4 * (3 * (encoder + 256 * 66) - first + (4 * encoder - first) * ("adat" in case))
    first = 225 * 100 * 32
    encoder = first + 9 * 800 * 64
    network = encoder + 2 * 576 * 256 + 256 * 510
    aux = {"der": 0, "der-rqdia": 3 * network - first, "adat": 4 * (encoder + 576 * 128) - first + 3 * 128 * 160}[case]
    return 64 * (5 * network - first + aux)


@pytest.mark.parametrize("case", CASES)
def test_the_benchmark_counts_only_the_work_that_an_algorithm_needs(case):
    small = {"drq": {"batch_size": 2}, "ppo": {"num_envs": 2, "num_steps": 8}}.get(case[:3], {})
    work = CASES[case](40, False, cuda=False, **small)
    assert "simulator" not in work.parts
    assert benchmark.count_flops(work.parts["update"].run) == pytest.approx(needed_flops(case), rel=0.002)


def test_the_benchmarks_figures_follow_from_its_times(monkeypatch):
    times = iter([0.001, 0.002, 0.009, 0.002, 0.1])  # acting, sampling, update, simulator, matrix product
    monkeypatch.setattr(benchmark, "seconds", lambda *_: next(times))
    row = benchmark.measure("der-rqdia", benchmark.Args(buffer_size=40, rounds=1, cuda=False), cudagraphs=False)
    assert (row["update ms"], row["steps/s"], row["unit ms"], row["limit GFLOP/s"]) == ("7.000", "83.33", "10.0", "172")
    assert (row["unit GFLOP"], row["share"]) == ("0.73", "43%")
