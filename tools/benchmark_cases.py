"""The benchmark's cases: each script's agent, wired as its `train` wires it, on full storage of random frames."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from models import SCRIPTS


class Part(NamedTuple):
    run: Callable[[], object]
    agent_steps: float = 1  # that one call serves


class Work(NamedTuple):
    device: torch.device
    parts: dict[str, Part]
    unit: tuple[str, ...]  # the parts that the share of the limit is taken over
    units: int = 1  # in one call of those


def random_images(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def play(env: Any, action: Callable[[], Any]) -> None:
    if env.step(action()).last:
        env.reset(env.episode + 1)


def atari(script: ModuleType, buffer_size: int, simulator: bool, **settings: Any) -> Work:
    args = script.Args(env="ms_pacman", buffer_size=buffer_size, total_timesteps=buffer_size, **settings)
    device = script.set_up(args)
    replay, agent = script.Replay(args, device), script.Agent(args, 9, device)
    graphed = partial(script.graphed, args, device)
    act, update = graphed(agent.act), graphed(partial(agent.update, replay), agent.optimizer)
    images, beta = random_images(101, 4, 84, 84), torch.tensor(0.5, device=device)

    def store() -> None:
        t = replay.frames_added
        replay.add(script.Step(images[0], t % 9, float(t % 7 == 0), images[t % 101], t % 200 == 0, False))

    def act_and_store() -> None:
        int(act(torch.from_numpy(images[:1]).to(device)))
        store()

    while replay.steps_added < buffer_size:
        store()
    parts = {
        "acting": Part(act_and_store),
        "sampling": Part(partial(graphed(replay.sample), beta)),
        "update": Part(partial(update, beta)),
    }
    if simulator:
        rng = np.random.default_rng(0)
        parts["simulator"] = Part(partial(play, script.Env(args.env, 0, "benchmark"), lambda: rng.integers(9)))
    return Work(device, parts, unit=("acting", "update"))


def procgen(script: ModuleType, _buffer_size: int, simulator: bool, **settings: Any) -> Work:
    args = script.Args(env="bigfish", **settings)
    device = script.set_up(args)
    rollout, agent = script.Rollout(args.num_steps, args.num_envs, device), script.Agent(args, device)
    graphed = partial(script.graphed, args, device)
    act, update = graphed(agent.act), graphed(partial(agent.update, rollout), agent.optimizer)
    obs = torch.from_numpy(random_images(args.num_envs, *script.OBS_SHAPE))
    rollout.obs[:] = obs
    rollout.actions[:], rollout.log_probs[:], rollout.values[:], rollout.offsets[:] = agent.act(obs.to(device))
    rollout.advantages.normal_()
    samples = torch.randperm(args.num_steps * args.num_envs, device=device).chunk(args.num_minibatches)[0]
    served = len(samples) / args.update_epochs

    def gather() -> None:
        for part in samples.split(script.CPU_CHUNK if device.type == "cpu" else len(samples)):
            rollout.obs[part // args.num_envs, part % args.num_envs]

    parts = {
        "acting": Part(lambda: act(obs.to(device))[0].tolist(), args.num_envs),
        "sampling": Part(gather, served),
        "update": Part(partial(update, samples), served),
    }
    if simulator:
        envs, rng = [script.Env(args.env, "train", seed) for seed in range(args.num_envs)], np.random.default_rng(0)
        parts["simulator"] = Part(lambda: [env.step(rng.integers(script.NUM_ACTIONS)) for env in envs], len(envs))
    return Work(device, parts, unit=("update",))


def control(script: ModuleType, buffer_size: int, simulator: bool, **settings: Any) -> Work:
    args = script.Args(env="cheetah_run", buffer_size=buffer_size, total_timesteps=4 * buffer_size, **settings)
    device = script.set_up(args)
    replay, agent = script.Replay(args, 6, device), script.Agent(args, 6, device)
    graphed = partial(script.graphed, args, device)
    act = graphed(agent.act)
    update_critic = graphed(partial(agent.update_critic, replay), agent.critic_optimizer)
    update_actor = graphed(agent.update_actor, agent.actor_optimizer, agent.alpha_optimizer)
    images, rng = random_images(101, 9, 84, 84), np.random.default_rng(0)

    def random_action() -> np.ndarray:
        return rng.uniform(-1, 1, 6).astype(np.float32)

    def store() -> None:
        t = replay.steps_added + 1
        replay.add(script.Step(images[0], random_action(), 1.0, images[t % 101], False, t % 250 == 0))

    def act_and_store() -> None:
        act(torch.from_numpy(images[:1]).to(device)).cpu()
        store()

    def two_updates() -> None:
        update_critic()
        update_actor(update_critic()[0])
        agent.update_target()

    while replay.steps_added < buffer_size:
        store()
    parts = {"acting": Part(act_and_store), "sampling": Part(graphed(replay.sample)), "update": Part(two_updates, 2)}
    if simulator:
        parts["simulator"] = Part(partial(play, script.Env(args, "benchmark"), random_action))
    return Work(device, parts, unit=("update",), units=2)


CASES: dict[str, Callable[..., Work]] = {
    "der": partial(atari, SCRIPTS["rqdia_der_atari"], aux="none"),
    "der-rqdia": partial(atari, SCRIPTS["rqdia_der_atari"]),
    "adat": partial(atari, SCRIPTS["adat_rainbow"]),
    "ppo": partial(procgen, SCRIPTS["adat_ppo_procgen"], aux="none", translate_rl=False),
    "ppo-adat": partial(procgen, SCRIPTS["adat_ppo_procgen"]),
    "drq": partial(control, SCRIPTS["rqdia_drq_dmc"], aux="none"),
    "drq-rqdia": partial(control, SCRIPTS["rqdia_drq_dmc"]),
}
