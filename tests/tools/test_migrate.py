"""tools/migrate.py, on runs that earlier releases really write. Those come from git's history."""

import signal
from pathlib import Path

import filelock
import pytest
import torch
import torch.nn.functional as F

import evaluate
import migrate
from adat_rqdia.models import load_model
from adat_rqdia.scripts import load_script
from helpers import (
    ALL_SCRIPTS,
    CATCH,
    CPU,
    OBS_SHAPE,
    ROOT,
    TINY,
    adat,
    der,
    drq,
    images,
    name_of,
    ppo,
    released,
    result_in,
    same_weights,
    saved_step,
    spy,
)

# Replay has wrapped, a game has ended and there has been an evaluation by the update that is stopped.
ATARI = dict(total_timesteps=420, learning_starts=385, buffer_size=300, n_step=5, eval_frequency=390, seed=3)
STOPS = {
    ppo: ({"eval_frequency": 16}, "update", 4),
    adat: (ATARI | {"translate_rl": True}, "update", 12),
    der: (ATARI | {"buffer_size": 1000}, "update", 12),
    drq: ({"total_timesteps": 1800, "learning_starts": 12, "buffer_size": 9}, "update_critic", 3),
}


@pytest.fixture
def release(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").mkdir()

    def load(script, commit="ea6616a"):
        name = f"{script.SCRIPT}.py"
        return load_script(released(commit, name, tmp_path / "old" / name))

    return load


def settings_of(script, **changes):
    upgrade = {"vf_coef": 0.01} if script is ppo else {}  # the changelog's step: this was the default
    return TINY[script] | {"eval_episodes": 1, "cuda": False} | upgrade | changes


def only_run():
    (folder,) = Path("runs").iterdir()
    return folder


def outputs(script, agent, obs):
    if script is ppo:
        return agent(obs, torch.full((len(obs), 2), 3))
    return (
        agent.eval().act(obs)
        if script is drq
        else agent.eval().online(F.pad(obs, [4 * getattr(agent.args, "translate_rl", 0)] * 4))
    )


def assert_same_steps(script, old, new):
    """The new replay has the old one's steps, but for the slot that an episode's end takes."""
    slots = (new.drawable if script is drq else new.priorities).nonzero()[:, 0]
    count = min(old.steps_added, old.capacity)
    assert count - 1 <= len(slots) <= count
    steps = torch.arange(old.steps_added - len(slots), old.steps_added) % old.capacity
    for name in ["actions", "discounts", *(["rewards"] if script is drq else ["returns", "priorities"])]:
        assert torch.equal(getattr(new, name)[slots], getattr(old, name)[steps]), name
    assert torch.equal(new.observations(slots), old.observations(old.stacks[steps, 0]))
    next_slots = slots + 1 if script is drq else new.next_slots[slots]
    assert torch.equal(new.observations(next_slots), old.observations(old.stacks[steps, 1]))


@pytest.mark.parametrize("script", ALL_SCRIPTS, ids=name_of)
def test_a_stopped_run_of_format_1_goes_on(script, release, monkeypatch):
    old, (changes, update, stop_at) = release(script), STOPS[script]
    settings, opened, updates = settings_of(script, **changes), spy(monkeypatch, old.Run, "resume"), []
    original = getattr(old.Agent, update)

    def stopping(*args):
        updates.append(None)
        if len(updates) == stop_at:
            signal.raise_signal(signal.SIGTERM)
        return original(*args)

    monkeypatch.setattr(old.Agent, update, stopping)
    with pytest.raises(SystemExit, match="143"):
        old.train(old.Args(**settings))
    before, step = opened[0][0][0], saved_step(only_run())
    before.resume()  # takes back PPO's unfinished iteration
    with pytest.raises(script.RunError, match="tools/migrate.py"):
        script.train(script.Args(**settings, run_dir=only_run()))
    migrate.main(["runs"])

    def compare(run, *args, **parts):
        opening(run, *args, **parts)
        ours, theirs, obs = run.parts, before.parts, images(2, *OBS_SHAPE[script])
        assert run.step == step and run.evaluations == before.evaluations
        torch.testing.assert_close(*(outputs(script, each["agent"], obs) for each in (ours, theirs)))
        ours["agent"].train()
        if script is not ppo:
            assert_same_steps(script, theirs["replay"], ours["replay"])
        if script in (adat, der):
            waiting = theirs["replay"].waiting
            assert ours["replay"].waiting == [reward for _, _, reward in waiting]
            assert ours["replay"].actions[: ours["replay"].slot][-len(waiting) :].tolist() == [
                a for _, a, _ in waiting
            ]

        # With no gradient, Adam's step comes from its moments alone: equal outputs show that they fit.
        for agent in (ours["agent"], theirs["agent"]):
            saved = [
                (part, part.state_dict()) for name, part in vars(agent).items() if name.endswith("optimizer")
            ]
            assert all(state["state"] for _, state in saved)
            for weight in agent.parameters():
                weight.grad = torch.zeros_like(weight)
            for optimizer, _ in saved:
                optimizer.step()
        torch.testing.assert_close(*(outputs(script, each["agent"], obs) for each in (ours, theirs)))
        assert script is not drq or ours["agent"].log_alpha == theirs["agent"].log_alpha
        ours["agent"].train()

    opening = script.Run.open
    monkeypatch.setattr(script.Run, "open", compare)
    script.train(script.Args(**settings, run_dir=only_run()))
    result = result_in(only_run())
    assert result["steps"] == settings["total_timesteps"]


@pytest.mark.parametrize("script", ALL_SCRIPTS, ids=name_of)
def test_a_finished_run_keeps_its_result_and_its_model(script, release, monkeypatch, capsys):
    old, settings = release(script), settings_of(script)
    opened = spy(monkeypatch, old.Run, "resume")
    score, before = old.train(old.Args(**settings)), result_in(only_run())
    with pytest.raises(SystemExit, match="migrate"):
        evaluate.main([str(only_run())])

    replace = Path.replace  # an interruption after the model
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(
            Path,
            "replace",
            lambda a, b: signal.default_int_handler(2, None) if b.name == "result.json" else replace(a, b),
        )
        migrate.main(["runs"])
    for _ in range(2):
        migrate.main(["runs"])
    assert "is up to date" in capsys.readouterr().out

    after = result_in(only_run())
    assert all(after[key] == before[key] for key in before.keys() - {"format", "args"})
    assert after["args"].items() > before["args"].items() and after["trained_by"] == ["format-1"]
    assert (
        script.train(script.Args(**settings, run_dir=only_run())) == score
        and "Finished already" in capsys.readouterr().out
    )
    model, obs = load_model(only_run(), cuda=False), images(2, *OBS_SHAPE[script])
    torch.testing.assert_close(
        outputs(script, model.agent, obs), outputs(script, opened[0][0][0].parts["agent"], obs)
    )


def test_a_run_stopped_before_its_first_step_and_what_cannot_be_migrated(release, capsys):
    old = release(der)
    for name in ("early", "live", "damaged", "edited"):
        args = old.Args(**settings_of(der), run_dir=Path("runs", name))
        agent = old.Agent(args, 6, CPU)
        parts = {
            "agent": agent,
            "optimizer": agent.optimizer,
            "replay": old.Replay(args, CPU),
            "env": old.Env("qbert", 1, "train"),
        }
        with old.open_run(args, CPU, parts) as run:
            run.settings |= {"mine": 1} if name == "edited" else {}
            run.save(run.state())
    Path("runs/damaged/checkpoint.pt").write_bytes(b"")
    kept = {path: path.read_bytes() for path in Path("runs").glob("*/[cs]*") if "early" not in str(path)}
    with filelock.FileLock("runs/live/.lock"), pytest.raises(SystemExit, match="3 of 4"):
        migrate.main(["runs"])
    errors = capsys.readouterr().err
    assert all(cause in errors for cause in ("is running", "damaged", "edited copy"))
    assert kept == {path: path.read_bytes() for path in kept}
    der.train(der.Args(**settings_of(der), run_dir=Path("runs/early")))
    assert result_in(Path("runs/early"))["steps"] == 60


def stop_format_2(old, settings, step, monkeypatch):
    """Returns the parts as they were at the stop, in mid-episode."""
    end_step, opened = old.Run.end_step, spy(monkeypatch, old.Run, "resume")

    def stopping(run, now, **options):
        if now == step:
            signal.raise_signal(signal.SIGTERM)
        end_step(run, now, **options)

    monkeypatch.setattr(old.Run, "end_step", stopping)
    with pytest.raises(KeyboardInterrupt):
        old.train(old.Args(**settings))
    return opened[0][0][0].parts


@pytest.mark.parametrize("migrated", [False, True])
@pytest.mark.parametrize("script", ALL_SCRIPTS, ids=name_of)
def test_a_stopped_run_of_format_2_goes_on_whole(script, migrated, release, monkeypatch):
    step = {ppo: 32, drq: 1300}.get(script, 50)
    settings = settings_of(
        script, eval_frequency=step // 2, **{"normalize_rewards": True} if script is ppo else {}
    )
    before, opening = stop_format_2(release(script, "2e6063b"), settings, step, monkeypatch), script.Run.open
    saved = torch.load(only_run() / "checkpoint.pt", weights_only=True)

    def compare(run, args, **parts):
        opening(run, args, **parts)
        for name, part in parts.items():
            ours, theirs = part.state_dict(), before[name].state_dict()
            torch.testing.assert_close(ours.get("state", ours), theirs.get("state", theirs), rtol=0, atol=0)
        assert run.step == step

    monkeypatch.setattr(script.Run, "open", compare)
    if migrated:
        migrate.main(["runs"])
    script.train(script.Args(**settings, run_dir=only_run(), allow_edits=not migrated))
    result = result_in(only_run())
    assert result["evaluations"][:1] == saved["evaluations"] and result["id"] == saved["id"]


@pytest.mark.parametrize("script", ALL_SCRIPTS, ids=name_of)
def test_a_finished_run_of_format_2_opens_before_and_after_migrating(script, release):
    old, settings = release(script, "2e6063b"), settings_of(script)
    score, before = old.train(old.Args(**settings)), result_in(only_run())
    weights = torch.load(only_run() / "model.pt", weights_only=True)["weights"]
    for allow_edits in (True, False):
        assert script.train(script.Args(**settings, run_dir=only_run(), allow_edits=allow_edits)) == score
        assert same_weights(load_model(only_run(), edits=allow_edits, cuda=False).agent.state_dict(), weights)
        migrate.main(["runs"])
    assert result_in(only_run()) == before | {"format": 3, "code": script.CODE}


def test_a_run_on_a_rendering_goes_on_under_the_wrapped_id(release, monkeypatch):
    settings = settings_of(ppo, env="CartPole-v1", normalize_rewards=True)
    stop_format_2(release(ppo, "2e6063b"), settings, 32, monkeypatch)
    monkeypatch.syspath_prepend(ROOT)
    with pytest.raises(SystemExit, match="not migrated"):
        migrate.main(["runs", "--env", CATCH["env"]])  # which has other images and actions
    migrate.main(["runs", "--env", wrapped := "examples.envs:CartPolePixels-v0"])
    updates = spy(monkeypatch, ppo.Agent, "update")
    ppo.train(ppo.Args(**settings | {"env": wrapped}, run_dir=only_run()))
    assert len(updates) == 2 and result_in(only_run())["env"] == wrapped


def test_runs_pass_only_to_this_releases_own_code(release, monkeypatch):
    assert set(migrate.PRESENT) == {script.CODE for script in (ppo, adat, der, drq)}, "update migrate.PRESENT"
    old = release(der, "2e6063b")
    old.train(old.Args(**settings_of(der)))
    monkeypatch.setattr(der, "CODE", "edited")
    with pytest.raises(SystemExit, match="not migrated"):
        migrate.main(["runs"])
    assert result_in(only_run())["code"] == old.digest(old.SOURCE)
