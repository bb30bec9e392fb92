"""Turn the weights, optimisers, replay and environments of format 1 into those of today's scripts."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from adat_rqdia.scripts import CONTROL, PROCGEN


def rearranged(old: Tensor, new: Tensor) -> Tensor:
    """A weight, or one of Adam's moments for it, in the shape and the memory layout of `new`."""
    if old.dim() == 2 and new.dim() == 4:  # Rainbow's convolutions were linear layers over patches [5, 5, C]
        old = old.view(len(old), 5, 5, -1).permute(0, 3, 1, 2)
    elif old.dim() == 2 and old.shape[1] == 576:  # its features were [3, 3, 64]; a wider reach gets zeros
        extra = int((new.shape[1] // 64) ** 0.5) - 3
        old = F.pad(old.view(-1, 3, 3, 64).permute(0, 3, 1, 2), [0, extra, 0, extra]).flatten(1)
    return torch.empty_like(new).copy_(old)


def agent(script: Any, args: Any, weights: dict[str, Tensor]) -> Any:
    with script.make_env(args, "train") as env:
        new = script.Agent(args, env.observation_space.shape, gym.spaces.flatdim(env.action_space), torch.device("cpu"))
    if script.SCRIPT == CONTROL:
        weights = {
            k.replace("encoder.0.layers", "encoder.convs").replace("encoder.1", "encoder.trunk"): v
            for k, v in weights.items()
        }
    new.load_state_dict({name: rearranged(weights[name], value) for name, value in new.state_dict().items()})
    return new


def optimizer(new: torch.optim.Optimizer, state: dict[int, dict[str, Tensor]]) -> dict[str, Any]:
    weights = [weight.detach() for group in new.param_groups for weight in group["params"]]
    state = {i: {k: v if k == "step" else rearranged(v, weights[i]) for k, v in state[i].items()} for i in state}
    return new.state_dict() | {"state": state}


def parts(script: Any, args: Any, old: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's. Procgen's games are left out: they were stored as states, and now resume from actions."""
    new_agent = agent(script, args, old["agent"])
    if script.SCRIPT == CONTROL:  # the temperature had an optimiser of its own
        alpha = {len(list(new_agent.actor.parameters())): state for state in old["alpha_optimizer"]["state"].values()}
        old["actor_optimizer"]["state"] |= alpha
    optimizers = {name: value for name, value in vars(new_agent).items() if name.endswith("optimizer")}
    new = {"agent": new_agent.state_dict()} | {k: optimizer(v, old[k]["state"]) for k, v in optimizers.items()}
    if script.SCRIPT != PROCGEN:
        new_replay = replay(script, args, old["replay"])
        new |= {"replay": new_replay.state_dict(), "env": episode(script, args, old["env"], new_replay)}
    return new


def replay(script: Any, args: Any, old: dict[str, Any]) -> Any:
    """Frames had a ring of their own, and a step held the numbers of its frames. Now it lies in its frame's slot."""
    control = script.SCRIPT == CONTROL
    new = script.Replay(args, (9, 84, 84), old["actions"].shape[1]) if control else script.Replay(args, (4, 84, 84))
    count = min(len(old["frames"]), new.capacity)
    order = torch.arange(old["frames_added"] - count, old["frames_added"]) % max(len(old["frames"]), 1)
    torch.index_select(old["frames"].view(-1, *new.frames.shape[1:]), 0, order, out=new.frames[:count])
    slot_of = torch.full((len(old["frames"]),), -1).index_put((order,), torch.arange(count))
    new.slot = count - 1

    def place(stacks: Any) -> Tensor:
        """The slots of these stacks' newest frames, whose ages are set on the way."""
        slots = slot_of[torch.as_tensor(stacks, dtype=torch.long).view(-1, script.STACK)]
        new.ages[slots[:, -1]] = slots[:, -1] - slots[:, 0]
        return slots[:, -1]

    steps = (slot_of[old["stacks"][: old["steps_added"], 0]] >= 0).all(1).nonzero()[:, 0]
    slots, next_slots = place(old["stacks"][steps, 0]), place(old["stacks"][steps, 1])
    place(old["stack"])
    for name in ["actions", "discounts", *(["rewards"] if control else ["returns", "priorities"])]:
        getattr(new, name)[slots] = old[name][steps]
    doomed = (new.slot + torch.arange(1, script.STACK)) % new.capacity  # replay never draws the next to be written
    if control:
        new.drawable[slots], new.drawable[doomed] = True, False
        return new
    new.priorities[doomed] = 0
    new.next_slots[slots], new.waiting = next_slots, [reward for _, _, reward in old["waiting"]]
    for stack, action, _ in old["waiting"]:
        new.actions[place(stack)] = action
    new.max_priority.copy_(old["max_priority"])
    new.newest.fill_(new.slot % new.capacity)
    return new


def episode(script: Any, args: Any, old: dict[str, Any], new_replay: Any) -> dict[str, Any]:
    """An episode's seed came from its number. On Atari it gave 1 + seed % 30 no-ops: find one that does so now."""
    seed = int(np.random.default_rng([args.seed, *f"train {old['episode']}".encode()]).integers(2**31))
    if script.SCRIPT == CONTROL:
        return old | {"seed": seed}
    with script.make_env(args, "train") as env:
        for candidate in range(300):
            obs = torch.tensor(env.reset(seed=candidate)[0])
            if env.unwrapped.ale.getEpisodeFrameNumber() == 1 + seed % 30:
                break
    obs = new_replay.observations(new_replay.newest)[0] if old["actions"] else obs
    return old | {"seed": candidate, "obs": obs}
