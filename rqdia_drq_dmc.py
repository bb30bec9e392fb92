"""rQdia + DrQ on the DeepMind Control Suite, from pixels.

Moving a frame by a few pixels changes nothing about the task, so it should change no Q-value. DrQ asks
that only of the action that was taken. rQdia asks it of many: it pairs every state of a batch with every
action of the batch, and penalises any difference between the Q-values of the clean and of the shifted
state. The pairs are made from the encoder's features, so no image is encoded more often than in DrQ.

"rQdia: Regularizing Q-Value Distributions With Image Augmentation". https://github.com/slerman12/rQdia

    python rqdia_drq_dmc.py --env cheetah_run              # the paper's setting
    python rqdia_drq_dmc.py --env cheetah_run --aux none   # its baseline, DrQ
    python rqdia_drq_dmc.py --env cartpole_swingup --batch-size 32 --total-timesteps 100000

Shapes: N states, M actions, P pairs of them, C channels, H x W pixels, D features, A action dimensions.
"""

import copy
import difflib
import hashlib
import importlib.util
import json
import math
import os
import platform
import re
import signal
import sys
import textwrap
import time
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

try:
    import filelock
    import numpy as np
    import torch
    import torch.nn.functional as F
    import tyro
    from torch import Tensor, nn
    from torch.utils.tensorboard import SummaryWriter
    from tqdm import tqdm
except ImportError as error:
    sys.exit(f"error: {error}. Run: pip install torch numpy tyro tqdm tensorboard filelock")

SCRIPT = "rqdia_drq_dmc"


@dataclass
class Args:
    """Train DrQ + rQdia on a dm-control task. The defaults are the paper's; the same command again continues a run."""

    env: Annotated[str, tyro.conf.arg(aliases=["--env-id"])] = "cheetah_run"
    """a task of the suite, as domain_task"""
    seed: int = 1
    """seeds the weights, the sampling and the episodes' starting states"""
    exp_name: str = SCRIPT
    """a name for the experiment, part of the run folder's"""
    run_dir: Path | None = None
    """the run folder; by default one under runs/, named after the settings"""
    cuda: bool = True
    """train on a GPU if there is one"""
    cudagraphs: bool = False
    """on a GPU, replay acting and updates as CUDA graphs"""
    total_timesteps: int = 500_000
    """the budget in control steps (agent steps x action repeat)"""
    eval_frequency: int = 100_000
    """control steps between evaluations; there is always one at 100k, at 500k and at the end"""
    eval_episodes: int = 10
    """episodes in an evaluation"""
    action_repeat: int | None = None
    """control steps in an agent step; by default 2 in finger_spin and walker_walk, 8 in cartpole_swingup, else 4"""

    aux: Literal["rqdia", "none"] = "rqdia"
    """the auxiliary loss"""
    aux_coef: float = 1.0
    """weight of the auxiliary loss"""
    rqdia_action_fraction: float = 1.0
    """m / n: the share of the batch's actions that every state is paired with"""
    rqdia_min_q: bool = False
    """compare the smaller of the two critics' values (Algorithm 1), not each critic's (Figure 6)"""

    buffer_size: int = 100_000
    """agent steps that replay holds"""
    learning_starts: int = 1_000
    """agent steps of random actions before the first update"""
    batch_size: int = 128
    """n: samples in an update"""
    gamma: float = 0.99
    """gamma: the discount of an agent step"""
    learning_rate: float = 1e-3
    """Adam's learning rate for the encoder, the critics and the actor"""
    alpha_learning_rate: float = 1e-4
    """Adam's learning rate for the temperature"""
    initial_alpha: float = 0.1
    """alpha: the temperature at the start"""
    policy_frequency: int = 2
    """agent steps between updates of the actor and the temperature"""
    target_network_frequency: int = 2
    """agent steps between updates of the target network"""
    tau: float = 0.01
    """tau: how far the target's Q heads move at each of those"""
    encoder_tau: float = 0.05
    """how far the target's encoder moves"""

    def __post_init__(self) -> None:
        require_range(self, "seed", 0, 2**32 - 1)
        require_range(self, "total_timesteps eval_frequency eval_episodes batch_size", 1)
        require_range(self, "policy_frequency target_network_frequency", 1)
        require_range(self, "aux_coef learning_starts", 0)
        require_range(self, "learning_rate alpha_learning_rate initial_alpha", 1e-12)
        require_range(self, "rqdia_action_fraction", 1e-12, 1)
        require_range(self, "gamma tau encoder_tau", 0, 1)
        require(self.buffer_size >= self.batch_size, f"--buffer-size must be at least --batch-size, {self.batch_size}")
        require(self.repeat > 0 and EPISODE % self.repeat == 0, f"--action-repeat must divide an episode, {EPISODE}")

    @property
    def repeat(self) -> int:
        by_task = {"finger_spin": 2, "walker_walk": 2, "cartpole_swingup": 8}.get(self.env, 4)
        return by_task if self.action_repeat is None else self.action_repeat

    @property
    def method(self) -> str:
        return "DrQ+rQdia" if self.aux == "rqdia" else "DrQ"


# ---- The paper's idea: rQdia ----


def random_shift(images: Tensor, pad: int = 4) -> Tensor:
    """Move each image [N, C, H, W] by up to `pad` pixels along either axis, repeating its edge."""
    n, _, h, w = images.shape
    rows, columns = torch.randint(2 * pad + 1, (2, n), device=images.device)
    # A view of every image-sized window on the padded image: [N, C, 2 pad + 1, 2 pad + 1, H, W].
    windows = F.pad(images, [pad] * 4, mode="replicate").unfold(2, h, 1).unfold(3, w, 1)
    return windows[torch.arange(n, device=images.device), :, rows, columns]


def rqdia_loss(
    q_fn: Callable[[Tensor, Tensor], Tensor], features: Tensor, aug_features: Tensor, actions: Tensor
) -> Tensor:
    """Equation 3, summed over critics: how far Q moves under augmentation, for each state and each action [M, A].

    The features [N, D] are of clean and of augmented states, and both get a gradient.
    `q_fn` maps features [P, D] and actions [P, A] to [critics, P].
    """
    n, m = len(features), len(actions)
    paired_actions = actions.repeat(n, 1)  # [N * M, A]: pair i * M + j is state i with action j
    q = q_fn(features.repeat_interleave(m, dim=0), paired_actions)
    aug_q = q_fn(aug_features.repeat_interleave(m, dim=0), paired_actions)
    return ((q - aug_q) ** 2).mean(1).sum()


# ---- Soft Actor-Critic (Haarnoja et al. 2018), with DrQ's two views (Yarats et al. 2021) ----


def squashed_sample(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Actions tanh(u) [N, A] for Gaussian u = mean + std * noise, and their log-densities [N]."""
    u = mean + log_std.exp() * noise
    gaussian = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
    squashing = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh(u)^2), finite for any u
    return u.tanh(), (gaussian - squashing).sum(1)


def soft_target(rewards: Tensor, discounts: Tensor, next_q: Tensor, next_log_probs: Tensor, alpha: Tensor) -> Tensor:
    """y = r + gamma (min Q' - alpha log pi), averaged over views. `next_q` is [critics, views, N]."""
    return rewards + discounts * (next_q.amin(0) - alpha * next_log_probs).mean(0)


def critic_loss(q: Tensor, targets: Tensor) -> Tensor:
    """A mean squared TD error for each critic and view, summed. `q` is [critics, views, N]."""
    return ((q - targets) ** 2).mean(2).sum()


def actor_loss(q: Tensor, log_probs: Tensor, alpha: Tensor) -> Tensor:
    """Seek value, by the more doubtful of the critics [critics, N], and entropy."""
    return (alpha.detach() * log_probs - q.amin(0)).mean()


def alpha_loss(alpha: Tensor, log_probs: Tensor, target_entropy: float) -> Tensor:
    """Lowers the temperature while the policy's entropy is above its target, and raises it while below."""
    return alpha * (-log_probs.detach().mean() - target_entropy)


# ---- Networks ----

STACK = 3
MAP_SIZE = 32 * 35 * 35  # of the convolutions' output
FEATURES = 50
CPU_IMAGES = 16  # a CPU is faster on pieces of a batch: this many images at a time,
CPU_STATES = 32  # and the pairs of this many states


def initialise(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
        nn.init.orthogonal_(layer.weight, math.sqrt(2) if isinstance(layer, nn.Conv2d) else 1)
        nn.init.zeros_(layer.bias)


def make_trunk() -> nn.Module:
    return nn.Sequential(nn.Linear(MAP_SIZE, FEATURES), nn.LayerNorm(FEATURES))


def make_head(inputs: int, outputs: int) -> nn.Module:
    relu = nn.ReLU(inplace=True)
    return nn.Sequential(nn.Linear(inputs, 1024), relu, nn.Linear(1024, 1024), relu, nn.Linear(1024, outputs))


class Convolutions(nn.Module):
    """uint8 [N, 9, 84, 84] -> feature maps [N, 32 * 35 * 35]. Only the critic's loss trains them."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3 * STACK, 32, 3, stride=2), nn.ReLU(inplace=True))
        for _ in range(3):
            self.layers.extend([nn.Conv2d(32, 32, 3), nn.ReLU(inplace=True)])

    def forward(self, obs: Tensor) -> Tensor:
        maps = []
        for part in obs.split(CPU_IMAGES if obs.is_cpu else len(obs)):
            x = part.to(torch.float32, copy=True, memory_format=torch.channels_last).div_(255)  # the fastest layout
            maps.append(self.layers(x).permute(0, 2, 3, 1).flatten(1))
        return torch.cat(maps)


class Critic(nn.Module):
    def __init__(self, action_dim: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(Convolutions(), make_trunk())  # images -> features [N, D]
        self.heads = nn.ModuleList(make_head(FEATURES + action_dim, 1) for _ in range(2))

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        """Both Q-values: [2, P]."""
        x = torch.cat([features, actions], dim=1)
        return torch.stack([head(x).squeeze(1) for head in self.heads])


class Actor(nn.Module):
    def __init__(self, action_dim: int) -> None:
        super().__init__()
        self.trunk = make_trunk()
        self.head = make_head(FEATURES, 2 * action_dim)

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Actions and their log-densities, from the critic's feature maps. In eval mode, the mean action."""
        mean, log_std = self.head(self.trunk(maps)).chunk(2, dim=1)
        noise = torch.randn_like(mean) if self.training else torch.zeros_like(mean)
        return squashed_sample(mean, -4 + 6 * log_std.tanh(), noise)  # log std in [-10, 2]


# ---- Replay and environment ----

EPISODE = 1_000  # control steps


class Step(NamedTuple):
    obs: np.ndarray  # [9, 84, 84]: three RGB frames, the oldest first
    action: np.ndarray
    reward: float
    next_obs: np.ndarray
    terminal: bool  # nothing to bootstrap from; a time limit is not terminal
    last: bool  # the episode is over


class Batch(NamedTuple):
    obs: Tensor
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    next_obs: Tensor


class Replay:
    """Uniform replay. It stores each frame once; a stack is three frame numbers."""

    def __init__(self, args: Args, action_dim: int, device: torch.device) -> None:
        self.args, self.capacity = args, min(args.buffer_size, args.total_timesteps // args.repeat)
        zeros = partial(allocate, device, "--buffer-size")
        span = self.capacity + STACK  # a frame a step, and one more for each episode that runs out of time
        self.frames = zeros(span + span // (EPISODE // args.repeat) + 2, 3, 84, 84, dtype=torch.uint8)
        self.stacks = zeros(self.capacity, 2, STACK, dtype=torch.long)  # of obs and of next_obs
        self.actions = zeros(self.capacity, action_dim)
        self.rewards, self.discounts = zeros(self.capacity), zeros(self.capacity)
        self.count = zeros(dtype=torch.long)  # steps_added, on the device, for sampling
        self.steps_added = self.frames_added = 0
        self.stack: list[int] = []  # of the present observation; empty between episodes

    def add(self, step: Step) -> None:
        stack = self.stack or [self.add_frame(step.obs[-3:])] * STACK
        next_stack = stack if step.terminal else [*stack[1:], self.add_frame(step.next_obs[-3:])]
        slot = self.steps_added % self.capacity
        self.stacks[slot] = torch.tensor([stack, next_stack])
        self.actions[slot], self.rewards[slot] = torch.from_numpy(step.action), step.reward
        self.discounts[slot] = 0 if step.terminal else self.args.gamma
        self.steps_added += 1
        self.count.fill_(self.steps_added)
        self.stack = [] if step.last else next_stack

    def add_frame(self, frame: np.ndarray) -> int:
        slot = self.frames_added % len(self.frames)
        self.frames[slot] = torch.from_numpy(frame)
        self.frames_added += 1
        return slot

    def observations(self, stacks: Tensor) -> Tensor:
        return self.frames.index_select(0, stacks.flatten()).view(-1, 3 * STACK, 84, 84)

    def sample(self) -> Batch:
        draws = torch.rand(self.args.batch_size, dtype=torch.float64, device=self.count.device)
        slots = (draws * self.count.clamp(max=self.capacity)).long()
        obs, next_obs = map(self.observations, self.stacks[slots].unbind(1))
        return Batch(obs, self.actions[slots], self.rewards[slots], self.discounts[slots], next_obs)

    def state_dict(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "args"}
        return state | {"frames": self.frames[: self.frames_added]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.frames[: len(state["frames"])] = state["frames"]
        for name, value in state.items():
            if not isinstance(value, Tensor):
                setattr(self, name, value)
            elif name != "frames":
                getattr(self, name).copy_(value)


@contextmanager
def rendering() -> Iterator[None]:
    """Without a working OpenGL, dm-control fails in many ways, at import or at the first frame."""
    try:
        yield
    except Exception as error:
        sys.exit(
            f"error: dm-control cannot render with MUJOCO_GL={os.environ.get('MUJOCO_GL')} ({error}). On Debian or "
            "Ubuntu: apt install libegl1 libgl1, and leave MUJOCO_GL unset; or libosmesa6, with MUJOCO_GL=osmesa."
        )


def import_suite() -> Any:
    # dm-control asks for labmaze, which the suite never imports and which has no wheel from Python 3.13 on.
    without_labmaze = "mujoco dm-env lxml scipy pyparsing && pip install --no-deps dm-control"
    packages = "dm-control" if sys.version_info < (3, 13) else without_labmaze
    require(importlib.util.find_spec("dm_control"), f"No module named 'dm_control'. Run: pip install {packages}")
    if sys.platform == "linux" and not os.environ.get("MUJOCO_GL"):
        os.environ["MUJOCO_GL"] = "egl"  # needs no display
    os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")  # OSMesa's own thread ends in a traceback
    if importlib.util.find_spec("triton"):  # torch's optimisers import it, which crashes once Mesa's LLVM is loaded
        importlib.import_module("triton")
    with rendering():
        from dm_control import suite
    return suite


def find_env(name: str) -> str:
    bare = re.sub(r"(?i)^dm_control/|-v\d$", "", name.strip())
    bare = re.sub(r"(?i)^cup", "ball_in_cup", bare)
    return match_name(bare, map("_".join, import_suite().ALL_TASKS))


class Env:
    """A task seen through a camera, with action repeat, a frame stack, and actions in [-1, 1]."""

    def __init__(self, args: Args, purpose: str) -> None:
        suite = import_suite()
        domain, task = next(pair for pair in suite.ALL_TASKS if "_".join(pair) == args.env)
        self.sim = suite.load(domain, task, task_kwargs={"random": 0})  # `reset` does the seeding
        weakref.finalize(self, self.sim.physics.free)
        self.args, self.purpose, self.camera = args, purpose, 2 if domain == "quadruped" else 0
        spec = self.sim.action_spec()
        self.action_dim = spec.shape[0]
        self.low, self.high = spec.minimum, spec.maximum
        if domain == "lqr":  # the only one without bounds
            self.low, self.high = -1.0, 1.0
        with rendering():
            self.reset(0)

    def reset(self, episode: int) -> None:
        """Start episode number `episode`, which its number and actions determine."""
        self.sim.task.random.seed(make_seeds(self.args.seed, f"{self.purpose} {episode}", 1)[0])
        self.sim.reset()
        self.obs = np.concatenate([self.render()] * STACK)
        self.episode, self.score = episode, 0.0
        self.actions: list[list[float]] = []

    def render(self, size: int = 84) -> np.ndarray:
        return self.sim.physics.render(size, size, self.camera).transpose(2, 0, 1)

    def simulate(self, action: list[float]) -> tuple[float, bool]:
        control, reward = self.low + (np.array(action) + 1) / 2 * (self.high - self.low), 0.0
        for _ in range(self.args.repeat):
            outcome = self.sim.step(control)
            reward += float(outcome.reward)
            if outcome.last():
                break
        self.score += reward
        self.actions.append(action)
        return reward, bool(outcome.discount == 0)

    def step(self, action: np.ndarray) -> Step:
        require(np.isfinite(action).all(), "the actor's output is not finite. Try a lower --learning-rate")
        reward, terminal = self.simulate(action.tolist())
        obs, self.obs = self.obs, np.concatenate([self.obs[3:], self.render()])
        last = terminal or len(self.actions) * self.args.repeat == EPISODE
        return Step(obs, action, reward, self.obs, terminal, last)

    def state_dict(self) -> dict[str, Any]:
        return {"episode": self.episode, "actions": self.actions, "obs": torch.tensor(self.obs)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Play the episode again. The physics' own saved state is incomplete: reacher loses its target."""
        self.reset(state["episode"])
        for action in state["actions"]:
            self.simulate(action)
        self.obs = state["obs"].numpy()


def observe(env: Env, device: torch.device) -> Tensor:
    return torch.from_numpy(env.obs)[None].to(device)


# ---- Agent and training ----


class Agent(nn.Module):
    def __init__(self, args: Args, action_dim: int, device: torch.device) -> None:
        super().__init__()
        self.args, self.device, self.target_entropy = args, device, -action_dim
        self.actor = Actor(action_dim).apply(initialise)
        self.critic = Critic(action_dim).apply(initialise)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.initial_alpha)))
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        adam = partial(torch.optim.Adam, lr=args.learning_rate, fused=True)
        self.critic_optimizer = adam(self.critic.parameters())
        self.actor_optimizer = adam(self.actor.parameters())
        self.alpha_optimizer = adam([self.log_alpha], lr=args.alpha_learning_rate, betas=(0.5, 0.999))

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        return self.actor(self.critic.encoder[0](obs))[0]

    def update_critic(self, replay: Replay) -> tuple[Tensor, dict[str, Tensor]]:
        """One gradient step on the encoder and the Q heads. Returns the batch's states too, for the actor."""
        batch, n = replay.sample(), self.args.batch_size
        views = torch.cat([batch.obs, random_shift(batch.obs)])  # [2N, C, H, W]: clean, then shifted
        next_views = torch.cat([batch.next_obs, random_shift(batch.next_obs)])
        with torch.no_grad():
            next_actions, log_probs = self.actor(self.critic.encoder[0](next_views))
            next_q = self.target(self.target.encoder(next_views), next_actions).view(2, 2, n)
            targets = soft_target(batch.rewards, batch.discounts, next_q, log_probs.view(2, n), self.log_alpha.exp())

        # The loss is critic_loss + aux_coef * rqdia_loss. Each leaves its gradient on `features`,
        # and one pass then takes the sum through the encoder.
        encoded = self.critic.encoder(views)
        features = encoded.detach().requires_grad_()  # [2N, D]
        self.critic_optimizer.zero_grad()
        q = self.critic(features, batch.actions.repeat(2, 1)).view(2, 2, n)
        loss = critic_loss(q, targets)
        loss.backward()
        logs = {"qf_loss": loss.detach(), "q_values": q.detach().mean()}
        if self.args.aux == "rqdia":
            logs["aux_loss"] = self.backward_rqdia(features[:n], features[n:], batch.actions)
        encoded.backward(features.grad)
        self.critic_optimizer.step()
        return batch.obs, logs

    def backward_rqdia(self, features: Tensor, aug_features: Tensor, actions: Tensor) -> Tensor:
        """Add the rQdia loss's gradients. A CPU takes a few states at a time, as all pairs would fill a gigabyte."""

        def q_fn(features: Tensor, actions: Tensor) -> Tensor:
            q = self.critic(features, actions)
            return q.amin(0, keepdim=True) if self.args.rqdia_min_q else q

        n = len(features)
        actions = actions[: max(1, round(self.args.rqdia_action_fraction * n))]
        losses, size = [], CPU_STATES if features.is_cpu else n
        for clean, augmented in zip(features.split(size), aug_features.split(size), strict=True):
            loss = len(clean) / n * rqdia_loss(q_fn, clean, augmented, actions)
            (self.args.aux_coef * loss).backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def update_actor(self, obs: Tensor) -> dict[str, Tensor]:
        """One gradient step on the actor and one on the temperature, from the clean view."""
        convolutions, trunk = self.critic.encoder
        with torch.no_grad():
            maps = convolutions(obs)
            features = trunk(maps)
        actions, log_probs = self.actor(maps)
        alpha = self.log_alpha.exp()
        losses = {
            "actor_loss": actor_loss(self.critic(features, actions), log_probs, alpha),
            "alpha_loss": alpha_loss(alpha, log_probs, self.target_entropy),
        }
        for loss, optimizer in zip(losses.values(), [self.actor_optimizer, self.alpha_optimizer], strict=True):
            optimizer.zero_grad()
            loss.backward(inputs=optimizer.param_groups[0]["params"])  # through the Q heads, but not into them
            optimizer.step()
        return {name: x.detach() for name, x in (losses | {"alpha": alpha, "entropy": -log_probs.mean()}).items()}

    @torch.no_grad()
    def update_target(self) -> None:
        for (name, target), online in zip(self.target.named_parameters(), self.critic.parameters(), strict=True):
            target.lerp_(online, self.args.encoder_tau if name.startswith("encoder") else self.args.tau)


def evaluate(agent: Agent, args: Args) -> dict[str, list[float]]:
    """Returns of whole episodes under the policy's mean action."""
    env, returns = Env(args, "evaluate"), []
    agent.eval()
    for episode in range(args.eval_episodes):
        env.reset(episode)
        while not env.step(agent.act(observe(env, agent.device))[0].cpu().numpy()).last:
            pass
        returns.append(env.score)
    agent.train()
    return {"returns": returns}


def train(args: Args) -> float:
    """Train, or continue the run with these settings, and return its score."""
    args = replace(args, env=find_env(args.env))
    require(args.total_timesteps % args.repeat == 0, f"--total-timesteps must divide by the repeat, {args.repeat}")
    if args.total_timesteps <= args.learning_starts * args.repeat:
        print("warning: the budget ends before --learning-starts, so nothing will be learnt", file=sys.stderr)
    device = set_up(args)
    env = Env(args, "train")
    replay, agent = Replay(args, env.action_dim, device), Agent(args, env.action_dim, device)
    act = graphed(args, device, agent.act)
    update_critic = graphed(args, device, partial(agent.update_critic, replay), agent.critic_optimizer)
    update_actor = graphed(args, device, agent.update_actor, agent.actor_optimizer, agent.alpha_optimizer)

    optimizers = {name: value for name, value in vars(agent).items() if name.endswith("_optimizer")}
    with open_run(args, device, {"agent": agent, "replay": replay, "env": env} | optimizers) as run:
        benchmarks = (100_000, 500_000)
        for control_step in run.steps(partial(evaluate, agent, args), args.repeat, log_every=50, milestones=benchmarks):
            step = control_step // args.repeat
            warming_up = step <= args.learning_starts
            action = torch.rand(env.action_dim) * 2 - 1 if warming_up else act(observe(env, device))[0].cpu()
            played = env.step(action.numpy())
            replay.add(played)
            if played.last:
                run.log_episode(control_step, env.score, len(env.actions) * args.repeat)
                env.reset(env.episode + 1)
            if warming_up:
                continue
            obs, logs = update_critic()
            run.losses |= logs
            if step % args.policy_frequency == 0:
                run.losses |= update_actor(obs)
            if step % args.target_network_frequency == 0:
                agent.update_target()
    return run.score


# ---- Plumbing, the same in all four scripts: nothing below is about the algorithm ----

FORMAT = 1  # of the files in a run folder
CHECKPOINT_SECONDS = 300
PACKAGES = ["torch", "numpy", "ale-py", "procgen", "procgen-mirror", "dm-control", "mujoco"]


def require(condition: object, message: str) -> None:
    if not condition:
        sys.exit(f"error: {message}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require_range(args: Args, names: str, low: float, high: float = math.inf) -> None:
    allowed = f"from {low} to {high}" if high < math.inf else f"finite and at least {low}"
    for name in names.split():
        value = getattr(args, name)
        require(low <= value <= high and value < math.inf, f"{flag(name)} must be {allowed}, not {value}")


def match_name(typed: str, names: Iterable[str]) -> str:
    """The name that was meant, whatever the case and the punctuation."""
    known = {name.lower().replace("_", ""): name for name in names}
    key = re.sub(r"[\W_]", "", typed.lower())
    if key not in known:
        nearest = ", ".join(known[near] for near in difflib.get_close_matches(key, known, cutoff=0))
        sys.exit(f"error: --env: no environment is called {typed!r}. The nearest names are {nearest}.")
    return known[key]


def make_seeds(seed: int, purpose: str, count: int) -> list[int]:
    """Seeds that are unrelated to those of any other run or purpose."""
    return np.random.default_rng([seed, *purpose.encode()]).integers(2**31, size=count).tolist()


def set_up(args: Args) -> torch.device:
    torch.manual_seed(args.seed)
    torch.set_flush_denormal(True)  # Adam's moments for idle units decay to denormals, which a CPU is slow on
    if not (args.cuda and torch.cuda.is_available()):
        return torch.device("cpu")
    torch.set_float32_matmul_precision("high")  # TF32, which convolutions use already
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda")


def allocate(device: torch.device, sized_by: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    try:
        return torch.zeros(shape, dtype=dtype, device=device)
    except RuntimeError:
        sys.exit(f"error: {math.prod(shape) * dtype.itemsize / 1e9:.1f} GB do not fit on {device}; lower {sized_by}")


def graphed(args: Args, device: torch.device, fn: Callable, *optimizers: torch.optim.Optimizer) -> Callable:
    """With --cudagraphs, record `fn` at its fourth call and replay that from then on, free of Python's overhead.

    `fn` takes tensors, keeps its shapes, and finds all else that changes in tensors which stay in place.
    """
    if not (args.cudagraphs and device.type == "cuda"):
        return fn
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    calls, inputs, outputs = 0, [], None

    def call(*tensors: Tensor) -> Any:
        nonlocal calls, inputs, outputs
        calls += 1
        if calls < 4:  # torch asks for a few plain calls on a side stream first
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                outputs = fn(*tensors)
            torch.cuda.synchronize()
            return outputs
        if calls == 4:
            inputs = [tensor.clone() for tensor in tensors]
            for group in groups:
                group["capturable"] = True  # fused Adam always is, but refuses to be recorded unless told
            with torch.cuda.graph(graph, stream=stream):
                outputs = fn(*inputs)
            for group in groups:
                group["capturable"] = False
        for recorded, tensor in zip(inputs, tensors, strict=True):
            recorded.copy_(tensor)
        graph.replay()
        return outputs

    return call


def on_cpu(data: Any) -> Any:
    """Through NumPy, so that saving a slice neither copies it nor saves the tensor that it was cut from."""
    if isinstance(data, dict):
        return {key: on_cpu(value) for key, value in data.items()}
    return torch.from_numpy(data.cpu().numpy()) if isinstance(data, Tensor) else data


class Stopped(BaseException):
    """SIGINT or SIGTERM has arrived."""


class Run:
    """A run's progress and its folder. `parts` are all that a checkpoint must hold; each has a `state_dict`."""

    writer: SummaryWriter
    bar: tqdm

    def __init__(self, args: Args, device: torch.device, parts: dict[str, Any]) -> None:
        self.args, self.device, self.parts = args, device, parts
        self.settings = {k: v for k, v in asdict(args).items() if k not in ("cuda", "cudagraphs", "run_dir")}
        digest = hashlib.sha256(json.dumps([SCRIPT, self.settings], sort_keys=True).encode()).hexdigest()[:8]
        name = re.sub(r"[^\w.+-]", "_", f"{args.env}__{args.exp_name[:48]}__{args.seed}__{digest}")
        self.folder = Path(args.run_dir or Path("runs", name)).expanduser()
        self.step, self.score, self.finished, self.signal = 0, math.nan, False, 0
        self.evaluations: list[dict[str, Any]] = []
        self.losses: dict[str, Tensor] = {}  # of the latest update
        self.fallback: dict[str, Any] | None = None  # the state to save if a signal arrives now
        self.started = self.saved = time.monotonic()

    def steps(self, evaluate: Callable, stride: int, log_every: int, milestones: Iterable[int] = ()) -> Iterator[int]:
        """Yield the count that each remaining step will reach. Between steps: log, evaluate, save and stop."""
        if self.finished:
            return
        total, period = self.args.total_timesteps // stride * stride, self.args.eval_frequency
        first, since = self.step, time.monotonic()
        self.bar = tqdm(total=total, initial=first, unit="step", unit_scale=True, miniters=0, smoothing=0.05)
        with self.bar:
            while (evaluated := self.evaluations[-1]["step"] if self.evaluations else 0) < total:
                if self.signal:
                    raise Stopped
                due = self.step // period > evaluated // period or self.step in (total, *milestones)
                if due and self.step > evaluated:
                    self.evaluate(evaluate)
                    continue
                if time.monotonic() - self.saved > CHECKPOINT_SECONDS:
                    self.save(self.state())
                yield self.step + stride
                self.step += stride
                self.bar.update(self.step - self.bar.n)
                if self.step // stride % log_every == 0:
                    self.require_finite(self.losses)
                    for name, value in self.losses.items():
                        self.writer.add_scalar(f"losses/{name}", value.item(), self.step)
                    self.writer.add_scalar("charts/SPS", (self.step - first) / (time.monotonic() - since), self.step)
        self.finish()

    def evaluate(self, evaluate: Callable[[], dict[str, list[float]]]) -> None:
        self.require_finite(self.losses | self.parts["agent"].state_dict())
        self.bar.set_description("evaluating")
        with self.interruptible(self.state()):
            results = evaluate()
        self.bar.set_description("")
        self.evaluations.append({"step": self.step} | results)
        self.save(self.state())  # before logging, so that no resumed run logs this evaluation again
        for key, returns in results.items():
            self.writer.add_scalar(f"eval/episodic_{key.removesuffix('s')}", np.mean(returns), self.step)
        self.writer.flush()

    def log_episode(self, step: int, score: float, length: int) -> None:
        self.writer.add_scalar("charts/episodic_return", score, step)
        self.writer.add_scalar("charts/episodic_length", length, step)
        self.bar.set_postfix_str(f"return={score:g}", refresh=False)

    def require_finite(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            advice = "Any earlier checkpoint is kept; try a lower --learning-rate"
            require(tensor.isfinite().all(), f"{name} is not finite at step {self.step}. {advice}")

    @contextmanager
    def interruptible(self, state: dict[str, Any]) -> Iterator[None]:
        """For long work: a signal abandons it at once, and the run resumes from `state`."""
        self.fallback = state
        if self.signal:
            raise Stopped
        yield
        self.fallback = None

    def on_signal(self, number: int, _frame: object) -> None:
        self.signal = number
        if self.fallback and sys.exc_info()[0] is not Stopped:  # a second signal must not upset the first one's save
            raise Stopped

    def state(self) -> dict[str, Any]:
        rng = {"cpu": torch.get_rng_state()}
        if self.device.type == "cuda":
            rng["cuda"] = torch.cuda.get_rng_state()
        parts = {name: part.state_dict() for name, part in self.parts.items()}
        return {"step": self.step, "evaluations": self.evaluations, "rng": rng, "parts": parts}

    def save(self, state: dict[str, Any]) -> None:
        self.require_finite(self.losses | state["parts"]["agent"])
        self.writer.flush()
        self.write("checkpoint.pt", state | {"wall_seconds": time.monotonic() - self.started})
        self.saved = time.monotonic()

    def resume(self) -> None:
        """Take up whatever the folder holds, having checked that all of it belongs to this run."""
        names = ["settings.json", "result.json", "checkpoint.pt", "model.pt"]
        found = {name: self.read(name) for name in names if (self.folder / name).exists()}
        if result := found.get("result.json"):
            self.step, self.score, self.finished = result["steps"], result["score"], True
            (self.folder / "checkpoint.pt").unlink(missing_ok=True)
        elif state := found.get("checkpoint.pt"):
            self.step, self.evaluations = state["step"], state["evaluations"]
            self.started -= state["wall_seconds"]
            for name, part in self.parts.items():  # replay copies from the mapped file; others would keep it open
                part.load_state_dict(state["parts"][name] if name == "replay" else copy.deepcopy(state["parts"][name]))
            torch.manual_seed(self.args.seed + self.step)  # for a GPU that the run has only now moved to
            torch.set_rng_state(state["rng"]["cpu"])
            if self.device.type == "cuda" and "cuda" in state["rng"]:
                torch.cuda.set_rng_state(state["rng"]["cuda"])
        else:
            require("model.pt" not in found, f"{self.folder} has a model.pt but no result. Choose another --run-dir")
            self.write("settings.json", {})

    def finish(self) -> None:
        self.score, self.finished = float(np.mean(self.evaluations[-1]["returns"])), True
        installed = {name: metadata.version(name) for name in PACKAGES if any(metadata.distributions(name=name))}
        result = {"method": self.args.method, "env": self.args.env, "seed": self.args.seed, "steps": self.step}
        result |= {"score": self.score, "evaluations": self.evaluations}
        result |= {"versions": {"python": platform.python_version()} | installed, "device": str(self.device)}
        self.write("model.pt", {"weights": self.parts["agent"].state_dict()})
        self.write("result.json", result | {"wall_seconds": round(time.monotonic() - self.started, 1)})
        (self.folder / "checkpoint.pt").unlink()

    def write(self, name: str, content: dict[str, Any]) -> None:
        """All or nothing: a kill or a full disk leaves the file as it was."""
        content = {"format": FORMAT, "script": SCRIPT} | content | {"args": self.settings}
        temporary = self.folder / f"{name}.tmp"
        try:
            with temporary.open("wb") as file:
                if name.endswith(".json"):
                    file.write(json.dumps(content).encode() + b"\n")
                else:
                    torch.save(on_cpu(content), file)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self.folder / name)
        except (OSError, RuntimeError) as error:
            temporary.unlink(missing_ok=True)
            sys.exit(f"error: cannot write {self.folder / name}. Is the disk full? ({error.__context__ or error})")

    def read(self, name: str) -> dict[str, Any]:
        path, advice = self.folder / name, "Move it away, or choose another --run-dir"
        try:
            if name.endswith(".json"):
                content = json.loads(path.read_bytes())
            else:
                with zipfile.ZipFile(path) as archive:  # torch.load does not verify checksums
                    require(archive.testzip() is None, f"{path} is damaged (wrong checksum). {advice}")
                content = torch.load(path, weights_only=True, mmap=True)
            version, script, settings = content["format"], content["script"], dict(content["args"])
        except Exception as error:
            sys.exit(f"error: {path} is damaged, or not from this program ({type(error).__name__}). {advice}")
        require(version == FORMAT, f"{path} has format {version}, and this script reads {FORMAT}. Update the script")
        require(script == SCRIPT, f"{self.folder} holds a run of {script}. Choose another --run-dir")
        changed = [f"{flag(k)} {settings.get(k)} (now {v})" for k, v in self.settings.items() if settings.get(k) != v]
        require(not changed, f"{self.folder} holds a run with {', '.join(changed)}. Choose another --run-dir")
        return content


@contextmanager
def open_run(args: Args, device: torch.device, parts: dict[str, Any]) -> Iterator[Run]:
    """Lock the run folder and resume from it; turn a signal into a checkpoint and an exit."""
    run = Run(args, device, parts)
    unused = " (--cudagraphs applies only to a GPU)" if args.cudagraphs and device.type != "cuda" else ""
    print(f"{args.method} on {args.env}, device {device}{unused}, run folder {run.folder}", flush=True)
    try:
        run.folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(run.folder / ".lock", timeout=0), ExitStack() as cleanup:
            run.resume()
            if not run.finished:
                # TensorBoard drops what an earlier process logged after its last checkpoint.
                run.writer = cleanup.enter_context(SummaryWriter(run.folder, purge_step=run.step and run.step + 1))
                if run.step == 0:
                    run.writer.add_text("hyperparameters", textwrap.indent(json.dumps(run.settings, indent=0), "    "))
            for number in (signal.SIGINT, signal.SIGTERM):
                cleanup.callback(signal.signal, number, signal.signal(number, run.on_signal))
            try:
                yield run
            except (Stopped, BrokenPipeError):  # Ctrl-C on `script | tee log` breaks the progress bar's pipe first
                state, run.fallback = run.fallback or run.state(), None
                run.save(state)
                print(f"\nStopped and saved at step {run.step}. The same command continues the run.", file=sys.stderr)
                sys.exit(128 + run.signal)
    except filelock.Timeout:
        sys.exit(f"error: another process is running in {run.folder}. Stop it, or choose another --run-dir")
    except OSError as error:
        sys.exit(f"error: cannot use the run folder {run.folder}: {error}")
    print(f"Score {run.score:g} at step {run.step}. Results: {run.folder / 'result.json'}")


def main() -> None:
    train(tyro.cli(Args))


if __name__ == "__main__":
    main()
