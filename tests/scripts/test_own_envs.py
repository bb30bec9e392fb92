"""Users' environments, and the wrappers in examples/envs.py."""

import random
import subprocess
import sys
from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given
from hypothesis import strategies as st

from examples import envs
from helpers import (
    CATCH,
    adat,
    der,
    drq,
    flags,
    name_of,
    ppo,
    register,
    result_in,
    same_weights,
    spy,
    stop_at,
    tiny,
    weights_in,
    write_package,
)

each_script = pytest.mark.parametrize("script", [ppo, der, drq], ids=name_of)
GREY = Box(0, 255, (8, 8), np.uint8)


class Game(gym.Env):
    """Its frame shows the step's number. `rule(step, action, rng)` gives a reward and a terminal."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}

    def __init__(
        self, rule=lambda t, a, rng: (0, t == 2), space=GREY, actions=None, image=None, render_mode=None
    ):
        self.rule, self.observation_space, self.action_space = rule, space, actions or Discrete(2)
        self.image, self.render_mode = (
            image or (lambda t: np.full(space.shape, 40 * t % 256, np.uint8)),
            render_mode,
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.image(0), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward, ended = self.rule(self.t, action, self.np_random)
        self.t += 1
        return (
            self.image(self.t),
            reward,
            bool(ended),
            False,
            {"episode": np.ones(self.t), "lives": 9 - self.t or None},
        )

    def render(self):
        return self.image(self.t)


def own(script, folder=None, settings=(), **options):
    options = {"actions": Box(-1, 1, (1,)) if script is drq else None} | options
    small = {drq: dict(action_repeat=None, total_timesteps=10), ppo: {}}.get(script, dict(total_timesteps=24))
    name = register("Game-v0", lambda **more: Game(**options, **more))
    return tiny(script, **small | dict(settings), env=name, run_dir=folder)


RAINBOW = dict(
    total_timesteps=500, learning_starts=30, batch_size=16, n_step=12, learning_rate=1e-3, aux="none"
)


def test_ppo_takes_100_at_once_over_1_twice(tmp_path):
    def rule(t, action, _):
        return (100, True) if t == 0 and action == 0 else (1, t == 1)

    settings = dict(num_envs=8, total_timesteps=320, update_epochs=2, aux="none", eval_episodes=20)
    assert ppo.train(own(ppo, tmp_path, settings, rule=rule)) > 90


def test_rainbow_takes_a_lottery_of_mean_29_over_a_sure_1(tmp_path, monkeypatch):
    def rule(t, action, rng):
        return (rng.choice([-1, 99], p=[0.7, 0.3]) if action else 1), True

    explore(monkeypatch)
    settings = RAINBOW | dict(total_timesteps=200, v_min=-1, v_max=99, eval_episodes=200)
    assert der.train(own(der, tmp_path, settings, rule=rule)) == pytest.approx(29, abs=10)


def explore(monkeypatch):
    """Random actions in training, so that only what is learnt from them decides the score."""
    act = der.Agent.act
    monkeypatch.setattr(
        der.Agent, "act", lambda a, obs: act(a, obs) * 0 + random.randrange(2) if a.training else act(a, obs)
    )


def test_returns_beyond_the_atoms_stop_the_run_and_wider_atoms_give_the_right_policy(tmp_path, monkeypatch):
    def rule(t, action, rng):
        """A sure -12, or a gamble of -1 or -60."""
        return (rng.choice([-1, -60]) if action else -12), True

    explore(monkeypatch)
    settings = RAINBOW | dict(total_timesteps=200, eval_episodes=5)
    with pytest.raises(der.RunError, match="--v-min, --v-max: returns reach -(12|60)"):
        der.train(own(der, tmp_path, settings, rule=rule))
    assert der.train(own(der, tmp_path, settings | dict(v_min=-60, v_max=0), rule=rule)) == -12


@pytest.mark.parametrize("rewards, fits", [([-0.25] * 60, False), ([-0.25] * 45, True), ([-15, 15], False)])
def test_the_whole_discounted_return_from_every_step_counts(rewards, fits, tmp_path):
    settings = dict(total_timesteps=60, learning_starts=99)
    args = own(der, tmp_path, settings, rule=lambda t, *_: (rewards[t], t == len(rewards) - 1))
    with nullcontext() if fits else pytest.raises(der.RunError, match="--v-min"):
        assert der.train(args) == sum(rewards)


def test_only_atari_has_lives(tmp_path, monkeypatch):
    added = spy(monkeypatch, der.Replay, "add")
    der.train(own(der, tmp_path, dict(total_timesteps=3, n_step=1, learning_starts=9)))
    assert added[0][0][0].discounts[:3].tolist() == pytest.approx([0.99, 0.99, 0])


def test_a_rainbow_learns_catch(tmp_path):
    settings = dict(total_timesteps=1500, learning_starts=300, n_step=6, target_network_frequency=200)
    args = der.Args(
        **settings, env=CATCH["env"], aux="none", learning_rate=5e-4, eval_episodes=100, run_dir=tmp_path
    )
    assert der.train(args) > 0.3  # chance is -0.71


@each_script
@pytest.mark.parametrize(
    "space",
    [
        Dict(image=GREY),
        Box(-1, 1, (8, 8)),
        Box(0, 1, (8, 8), np.uint8),
        Box(0, 255, (3, 8, 8), np.uint8),
        Box(0, 255, (8,), np.uint8),
        Discrete(3),
    ],
    ids=str,
)
def test_what_is_no_image_of_bytes_is_refused(script, space, tmp_path):
    with pytest.raises(script.RunError, match="examples/envs.py"):
        script.train(own(script, tmp_path / "run", space=space))
    assert not list(tmp_path.iterdir())


@given(st.integers(5, 130), st.integers(1, 130), st.sampled_from([(), (1,), (3,), (5,)]), st.data())
def test_every_pixel_of_any_size_reaches_its_own_channel(h, w, colours, data):
    image, space = np.zeros((h, w, *colours), np.uint8), Box(0, 255, (h, w, *colours), np.uint8)
    place = tuple(data.draw(st.integers(0, size - 1)) for size in image.shape)
    image[place] = 255
    obs = der.make_env(own(der, space=space, image=lambda _: image[::-1])).reset()[0]
    lit = obs.reshape(4, -1, 92, 92).any((2, 3))
    assert (lit == (np.arange(len(lit[0])) == (place[2:] or [0])[0])).all() and obs[
        :, 4:-4, 4:-4
    ].sum() == obs.sum()


@each_script
def test_actions_keep_to_the_users_space(script, tmp_path):
    taken = []
    actions = (
        Box(np.float32([[0.1], [-3]]), np.float32([[0.7], [5]])) if script is drq else Discrete(2, start=7)
    )
    args = own(
        script, tmp_path, rule=lambda t, action, _: (taken.append(action) or 0, t == 2), actions=actions
    )
    script.train(args)
    if script is drq:
        env = drq.make_env(args)
        env.reset()
        env.step(np.float32([1, -1]))
        np.testing.assert_allclose(taken[-1], [[0.7], [-3]])
    assert script is drq or set(taken) <= {7, 8} and taken


def test_actions_of_the_wrong_kind_are_refused():
    with pytest.raises(der.RunError, match="not Discrete"):
        der.make_env(own(der, actions=Box(-1, 1, (1,))))
    with pytest.raises(drq.RunError, match="no bounded Box"):
        drq.make_env(own(drq, actions=Box(-np.inf, 1, (1,))))


@each_script
def test_an_endless_episode_is_cut_at_27000_steps_unless_it_has_a_limit(script):
    def limit():
        env = script.make_env(tiny(script, env="Game-v0", **({"action_repeat": 1} if script is drq else {})))
        return (env.unwrapped.envs[0] if script is ppo else env).get_wrapper_attr("_max_episode_steps")

    own(script)
    assert limit() == 27_000
    gym.registry["Game-v0"].max_episode_steps = 50_000
    assert limit() == 50_000


@each_script
def test_one_seed_gives_one_run_whichever_generator_the_environment_uses(script, tmp_path, monkeypatch):
    def rule(t, *_):
        return np.random.rand() + random.random() + torch.rand(()).item(), t == 2

    scores = [script.train(own(script, tmp_path / "a", rule=rule))]
    np.random.seed(), random.seed(), torch.seed()
    if script is not ppo:
        stop_at(monkeypatch, script, 3)
        with pytest.raises(KeyboardInterrupt):
            script.train(own(script, tmp_path / "b", dict(eval_frequency=4), rule=rule))
    scores.append(script.train(own(script, tmp_path / "b", dict(eval_frequency=4), rule=rule)))
    assert scores[0] == scores[1] != script.train(own(script, tmp_path / "c", dict(seed=2), rule=rule))
    assert same_weights(weights_in(tmp_path / "a"), weights_in(tmp_path / "b"))


def test_an_edit_to_a_module_in_the_working_directory_gives_a_new_score(tmp_path):
    write_package(tmp_path)
    for reward in (1, -1):
        (tmp_path / "mygame/rules.py").write_text(f"REWARD = {reward}")
        command = [sys.executable, "-B", der.__file__, *flags(CATCH | {"env": "mygame:Grid-v0"})]
        assert f"Score {reward} " in subprocess.check_output(command, cwd=tmp_path, text=True)


@pytest.mark.parametrize(
    "space, image, options, expected",
    [
        (Dict(image=GREY), {"image": np.full((8, 8), 9, np.uint8)}, {"key": "image"}, 9),
        (Box(-1, 1, (8, 8)), np.full((8, 8), -0.6, np.float32), {}, 51),
        (Box(0, 1, (3, 8, 8), bool), np.ones((3, 8, 8), bool), {"channels_first": True}, 255),
    ],
)
def test_the_example_wraps_other_observations(space, image, options, expected):
    inner = register("Inner-v0", lambda: Game(space=space, image=lambda _: image))
    obs = der.make_env(tiny(der, env=register("Outer-v0", lambda: envs.observed(inner, **options)))).reset()[
        0
    ]
    assert (obs[:, 4:-4, 4:-4] == expected).all() and len(obs) == (12 if expected == 255 else 4)


def test_the_example_scales_a_float_rendering_and_refuses_a_blank_one():
    def wrapped(image):
        return envs.rendered(register("Inner-v0", lambda **options: Game(image=image, **options)))

    env = wrapped(lambda t: 0.6 * t * np.eye(8)[..., None].repeat(3, 2) * (t == 1))
    assert env.reset()[0].max() == 0 and env.step(0)[0].max() == 153
    for image, cause in [
        (lambda _: np.full((8, 8, 3), 7, np.uint8), "stays blank"),
        (lambda _: 99 * np.eye(8), "spans"),
    ]:
        with pytest.raises(gym.error.Error, match=cause):
            wrapped(image)


def test_a_rendered_cartpole_trains(tmp_path):
    assert (
        adat.train(
            tiny(adat, env="examples.envs:CartPolePixels-v0", v_max=100, total_timesteps=24, run_dir=tmp_path)
        )
        > 5
    )


def test_an_evaluation_changes_no_frame_of_a_rendered_mujoco_task(tmp_path, monkeypatch):
    added = spy(monkeypatch, drq.Replay, "add")
    settings = dict(
        env="examples.envs:HopperPixels-v0", total_timesteps=12, action_repeat=None, learning_starts=99
    )
    for frequency in (6, 99):
        drq.train(tiny(drq, **settings, eval_frequency=frequency, run_dir=tmp_path / str(frequency)))
    frames = torch.stack([arguments[3] for arguments, _ in added])
    assert torch.equal(frames[:12], frames[12:]) and frames[:, -3:].float().std((1, 2, 3)).min() > 10
    assert len(result_in(tmp_path / "6")["evaluations"]) == 2
