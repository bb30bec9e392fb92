"""Turn the weights, optimisers and replay of format 1 into those of today's scripts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from adat_rqdia.models import make_agent
from adat_rqdia.scripts import CONTROL, PROCGEN


def rearranged(old: Tensor, new: Tensor) -> Tensor:
    """A weight, or one of Adam's moments for it, in the shape and the memory layout of `new`."""
    if old.dim() == 2 and new.dim() == 4:  # Rainbow's convolutions were linear, over patches [5, 5, C]
        old = old.view(len(old), 5, 5, -1).permute(0, 3, 1, 2)
    elif old.dim() == 2 and old.shape[1] == 576:  # its features were [3, 3, 64]; new ones get zeros
        extra = int((new.shape[1] // 64) ** 0.5) - 3
        old = F.pad(old.view(-1, 3, 3, 64).permute(0, 3, 1, 2), [0, extra, 0, extra]).flatten(1)
    return torch.empty_like(new).copy_(old)


def agent(script: Any, args: Any, weights: dict[str, Tensor]) -> Any:
    new = make_agent(script, args)
    if script.SCRIPT == CONTROL:
        weights = {key.replace("encoder.0.layers", "encoder.convs"): value for key, value in weights.items()}
        weights = {key.replace("encoder.1", "encoder.trunk"): value for key, value in weights.items()}
    new.load_state_dict({name: rearranged(weights[name], value) for name, value in new.state_dict().items()})
    return new


def optimizer(new: torch.optim.Optimizer, state: dict[int, dict[str, Tensor]]) -> dict[str, Any]:
    weights = [weight.detach() for group in new.param_groups for weight in group["params"]]
    for i, moments in state.items():
        moments |= {name: rearranged(moments[name], weights[i]) for name in ("exp_avg", "exp_avg_sq")}
    return new.state_dict() | {"state": state}


def parts(script: Any, args: Any, old: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's. Its episodes in progress are left out, as new ones begin."""
    new_agent = agent(script, args, old["agent"])
    if alpha := old.get("alpha_optimizer", {}).get("state"):  # DrQ's temperature had an optimiser of its own
        old["actor_optimizer"]["state"][len(list(new_agent.actor.parameters()))] = alpha[0]
    new = {k: optimizer(v, old[k]["state"]) for k, v in vars(new_agent).items() if k.endswith("optimizer")}
    new["agent"] = new_agent.state_dict()
    return new if script.SCRIPT == PROCGEN else new | {"replay": replay(script, args, old["replay"])}


def replay(script: Any, args: Any, old: dict[str, Any]) -> dict[str, Any]:
    """Frames had a ring of their own, and a step held their numbers. Now it lies in its frame's slot."""
    if control := script.SCRIPT == CONTROL:
        steps = args.total_timesteps // script.make_env(args).get_wrapper_attr("num_repeats")
        new = script.Replay(min(args.buffer_size, 2 * steps), (9, 84, 84), old["actions"].shape[1])
    else:
        size = min(args.buffer_size, 2 * args.total_timesteps)
        new = script.Replay(size, (4, 84, 84), args.n_step, args.gamma)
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
    doomed = (new.slot + torch.arange(1, script.STACK)) % new.capacity  # the next to be written
    if control:
        new.drawable[slots], new.drawable[doomed] = True, False
        return new.state_dict()
    new.priorities[doomed] = 0
    new.next_slots[slots], new.waiting = next_slots, [reward for _, _, reward in old["waiting"]]
    for stack, action, _ in old["waiting"]:
        new.actions[place(stack)] = action
    new.max_priority.copy_(old["max_priority"])
    new.newest.fill_(new.slot % new.capacity)
    return new.state_dict()
