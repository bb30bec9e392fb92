# /// script
# requires-python = ">=3.10,<3.13"
# dependencies = ["torch>=2.11", "gymnasium>=1.4", "dm-control>=1.0.50",
#                 "tyro>=1.0", "tensorboard>=2.21", "tqdm>=4.66", "filelock>=3.32"]
# ///
"""rQdia + DrQ on the DeepMind Control Suite, from pixels.

Moving a frame by a few pixels changes nothing about the task, so it should change no Q-value. DrQ asks
that only of the action that was taken. rQdia asks it of many: it pairs every state of a batch with every
action of the batch, and penalises any difference between the Q-values of the clean and of the shifted
state. The pairs are made from the encoder's features, so no image is encoded more often than in DrQ.

Lerman and Bi, "rQdia: Regularizing Q-Value Distributions With Image Augmentation", 2025. arXiv:2506.21367

    python rqdia_drq_dmc.py --env cheetah_run              # the paper's setting
    python rqdia_drq_dmc.py --env cheetah_run --aux none   # its baseline, DrQ

Shapes: N states, M actions, P pairs of them, C channels, H x W pixels, D features, A action dimensions.
"""

import copy
import json
import math
import os
import re
import signal
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache, partial
from hashlib import sha256
from importlib import import_module, metadata, util
from inspect import getfile
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin
from zipfile import ZipFile

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

SCRIPT = "rqdia_drq_dmc"  # tells the tools what kind of agent this is, so a copy keeps it


@dataclass
class Args:
    """The defaults are the paper's. The same command again continues a run."""

    env: Annotated[str, tyro.conf.arg(aliases=["--env-id"])] = "cheetah_run"  # domain_task, or a Gymnasium id
    seed: int = 1  # of the weights, the sampling and the episodes
    exp_name: str = Path(__file__).stem  # a name for the experiment, part of the run folder's
    run_dir: Path | None = None  # the run folder; by default one under runs/, named after the settings
    allow_edits: bool = False  # continue a run although the code has changed since
    track: bool = False  # log to Weights & Biases too
    cuda: bool = True  # train on a GPU if there is one
    cudagraphs: bool = False  # on a GPU, replay acting and updates as CUDA graphs
    bf16: bool = False  # run the hidden layers in bfloat16, which is faster where the hardware has it
    total_timesteps: int = 500_000  # the budget in control steps (agent steps x action repeat)
    eval_frequency: int = 100_000  # control steps between evaluations; also at 100k, at 500k and at the end
    eval_episodes: int = 10  # episodes in an evaluation
    action_repeat: int | None = None  # control steps in an agent step; by default 2, 4 or 8 by task, else 1

    aux: Literal["rqdia", "none"] = "rqdia"  # the auxiliary loss
    aux_coef: float = 1.0  # its weight
    rqdia_action_fraction: float = 1.0  # M / N: the share of the batch's actions that each state is paired with
    rqdia_min_q: bool = False  # compare the smaller critic's values (Algorithm 1), not each one's (Figure 6)

    buffer_size: int = 100_000  # frames that replay holds: one a step, and one more an episode
    learning_starts: int = 1_000  # agent steps of random actions before the first update
    batch_size: int = 128  # N: samples in an update
    gamma: float = 0.99  # the discount of an agent step
    learning_rate: float = 1e-3  # Adam's, for the encoder, the critics and the actor
    alpha_learning_rate: float = 1e-4  # for the temperature
    initial_alpha: float = 0.1  # the temperature at the start
    policy_frequency: int = 2  # agent steps between updates of the actor and the temperature
    target_network_frequency: int = 2  # agent steps between updates of the target network
    tau: float = 0.01  # how far the target's Q heads move in each of those
    encoder_tau: float = 0.05  # how far the target's encoder moves

    def __post_init__(self) -> None:
        check_flags(self, "total_timesteps eval_frequency eval_episodes action_repeat batch_size", 1)
        check_flags(self, "buffer_size policy_frequency target_network_frequency", 1)
        check_flags(self, "seed aux_coef learning_starts learning_rate alpha_learning_rate", 0)
        check_flags(self, "gamma tau encoder_tau", 0, 1)
        check_flags(self, "rqdia_action_fraction", 1e-12, 1)
        check_flags(self, "initial_alpha", 1e-12)

    @property
    def repeat(self) -> int:
        by_task = {"finger_spin": 2, "walker_walk": 2, "cartpole_swingup": 8}
        return self.action_repeat or by_task.get(self.env, 1 if is_own(self.env) else 4)

    @property
    def method(self) -> str:
        return "DrQ+rQdia" if self.aux == "rqdia" else "DrQ"


# ---- The paper's idea: rQdia. Each update of the critic adds rqdia_term on the TD loss's batch ----


def random_shift(images: Tensor, pad: int = 4) -> Tensor:
    """Move each image [N, C, H, W] by up to `pad` pixels along either axis, repeating its edge."""
    n, _, h, w = images.shape
    rows, columns = torch.randint(2 * pad + 1, (2, n), device=images.device)
    # A view of every image-sized window on the padded image: [N, C, 2 pad + 1, 2 pad + 1, H, W].
    windows = F.pad(images, [pad] * 4, mode="replicate").unfold(2, h, 1).unfold(3, w, 1)
    return windows[torch.arange(n, device=images.device), :, rows, columns]


def rqdia_loss(q_fn: Callable, features: Tensor, aug_features: Tensor, actions: Tensor) -> Tensor:
    """Equation 3, summed over critics: how far Q moves under augmentation, for each state and action [M, A].

    The features [N, D] are of clean and of augmented states, and both get a gradient.
    `q_fn` maps features [P, D] and actions [P, A] to [critics, P].
    """
    n, m = len(features), len(actions)
    paired_actions = actions.repeat(n, 1)  # [N * M, A]: pair i * M + j is state i with action j
    q = q_fn(features.repeat_interleave(m, dim=0), paired_actions)
    aug_q = q_fn(aug_features.repeat_interleave(m, dim=0), paired_actions)
    return ((q - aug_q) ** 2).mean(1).sum()


def rqdia_term(critic: Callable, features: Tensor, aug_features: Tensor, actions: Tensor, args: Args) -> Tensor:
    """Continuous actions cannot be listed, so the batch's own stand for all."""
    q_fn = (lambda *pairs: critic(*pairs).amin(0, keepdim=True)) if args.rqdia_min_q else critic
    m = max(1, round(args.rqdia_action_fraction * len(actions)))
    return rqdia_loss(q_fn, features, aug_features, actions[:m])


# ---- Soft Actor-Critic (Haarnoja et al. 2018), with DrQ's two views (Yarats et al. 2021) ----

STACK = 3  # frames in an observation
FEATURES = 50


def squashed_sample(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Actions tanh(u) [N, A] for Gaussian u = mean + std * noise, and their log-densities [N]."""
    u = mean + log_std.exp() * noise
    gaussian = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
    squashing = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh(u)^2), finite for any u
    return u.tanh(), (gaussian - squashing).sum(1)


@torch.no_grad()
def initialise(layer: nn.Module) -> None:
    """Orthogonal weights. A convolution is 0 but for its centre tap ("delta-orthogonal", Xiao et al. 2018)."""
    if isinstance(layer, nn.Linear):
        nn.init.orthogonal_(layer.weight)
    if isinstance(layer, nn.Conv2d):
        layer.weight.zero_()[:, :, 1, 1] = nn.init.orthogonal_(torch.empty(layer.weight.shape[:2]), math.sqrt(2))
    if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
        layer.bias.zero_()


class OutputLayer(nn.Linear):
    """In float32 even with --bf16, which spaces values near 100 by 0.5: rQdia subtracts two of them."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.to(self.weight.dtype))


def in_pieces(function: Callable, batch: Tensor, size: int) -> Tensor:
    """`function(batch)`, which a CPU computes faster on pieces that fit its cache."""
    return torch.cat([function(piece) for piece in batch.split(size if batch.is_cpu else len(batch))])


def make_trunk() -> nn.Module:
    return nn.Sequential(nn.Linear(32 * 35 * 35, FEATURES), nn.LayerNorm(FEATURES))


def make_head(inputs: int, outputs: int) -> nn.Module:
    relu = nn.ReLU(inplace=True)
    return nn.Sequential(nn.Linear(inputs, 1024), relu, nn.Linear(1024, 1024), relu, OutputLayer(1024, outputs))


class Encoder(nn.Module):
    """Pixels in 0..255 [N, C, 84, 84] -> feature maps [N, 35 * 35 * 32] -> features [N, D]."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convs, self.trunk = nn.Sequential(), make_trunk()
        for before, stride in [(channels, 2), (32, 1), (32, 1), (32, 1)]:
            self.convs.extend([nn.Conv2d(before, 32, 3, stride), nn.ReLU(inplace=True)])

    def maps(self, obs: Tensor) -> Tensor:
        pixels = obs.contiguous(memory_format=torch.channels_last)  # the fastest layout
        return in_pieces(lambda x: self.convs(x / 255).permute(0, 2, 3, 1).flatten(1), pixels, 16)

    def forward(self, obs: Tensor) -> Tensor:
        return self.trunk(self.maps(obs))


class Critic(nn.Module):
    def __init__(self, channels: int, action_dim: int) -> None:
        super().__init__()
        self.encoder = Encoder(channels)
        self.heads = nn.ModuleList(make_head(FEATURES + action_dim, 1) for _ in range(2))

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        """Both Q-values: [2, P]."""
        x = torch.cat([features, actions], dim=1)
        return torch.stack([in_pieces(head, x, 1024).squeeze(1) for head in self.heads])


class Actor(nn.Module):
    def __init__(self, action_dim: int) -> None:
        super().__init__()
        self.trunk, self.head = make_trunk(), make_head(FEATURES, 2 * action_dim)

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Actions and their log-densities, from the critic's feature maps. In eval mode, the mean action."""
        mean, log_std = self.head(self.trunk(maps)).chunk(2, dim=1)
        noise = torch.randn_like(mean) if self.training else torch.zeros_like(mean)
        return squashed_sample(mean, -4 + 6 * log_std.tanh(), noise)  # log std in [-10, 2]


class Replay(nn.Module):
    """Uniform replay: a ring of slots, each a frame and the step taken from it, if any. So at most two a step."""

    def __init__(self, args: Args, obs_shape: Any, action_dim: int) -> None:
        super().__init__()
        self.args, (channels, h, w) = args, obs_shape
        self.capacity = size = min(args.buffer_size, 2 * args.total_timesteps // args.repeat) + STACK
        self.frames = nn.Buffer(torch.zeros(size, channels // STACK, h, w, dtype=torch.uint8))
        self.ages = nn.Buffer(torch.zeros(size, dtype=torch.long))  # earlier frames of the same episode
        self.actions, self.rewards = nn.Buffer(torch.zeros(size, action_dim)), nn.Buffer(torch.zeros(size))
        self.discounts = nn.Buffer(torch.zeros(size))
        self.drawable = nn.Buffer(torch.zeros(size, dtype=torch.bool))
        self.slot = -1  # of the newest frame

    def start_episode(self, obs: Tensor) -> None:
        self.add_frame(obs, age=0)

    def add(self, action: Tensor, reward: float, next_obs: Tensor, terminal: bool) -> None:
        self.actions[self.slot] = action
        self.rewards[self.slot].fill_(reward)  # unlike an assignment, this does not wait for a GPU
        self.discounts[self.slot].fill_(0 if terminal else self.args.gamma)  # a time limit keeps the bootstrap
        self.drawable[self.slot].fill_(True)
        self.add_frame(next_obs, age=self.ages[self.slot] + 1)

    def add_frame(self, obs: Tensor, age: Tensor | int) -> None:
        self.slot = (self.slot + 1) % self.capacity
        self.frames[self.slot] = obs.chunk(STACK)[-1]
        self.ages[self.slot].fill_(age)
        self.drawable[(self.slot + STACK - 1) % self.capacity].fill_(False)  # its stack has just lost a frame

    def observations(self, slots: Tensor) -> Tensor:
        """The stack that ends at each slot, [N, C, H, W]. An episode's first frame stands in for earlier ones."""
        back = torch.arange(STACK - 1, -1, -1, device=slots.device).minimum(self.ages[slots, None])
        frames = self.frames.index_select(0, (slots[:, None] - back).flatten() % self.capacity)
        return frames.view(len(slots), -1, *frames.shape[2:])

    def sample(self) -> Tensor:
        counts = self.drawable.cumsum(0)
        draws = torch.rand(self.args.batch_size, dtype=torch.float64, device=counts.device) * counts[-1]
        return torch.searchsorted(counts, draws.long() + 1)

    def get_extra_state(self) -> int:
        return self.slot

    def set_extra_state(self, slot: int) -> None:
        self.slot = slot


# ---- Environment ----

AFFIXES = "^dm_control/|ball.?in"  # that people write round a task's name, or leave out


@cache
def start_opengl() -> str:
    """The renderer's name. Without a working one, dm-control would fail in many ways, at import or later."""
    require(util.find_spec("dm_control"), "No module named 'dm_control'. Run: pip install dm-control")
    if sys.platform == "linux" and not os.environ.get("MUJOCO_GL"):
        os.environ["MUJOCO_GL"] = "egl"  # needs no display
    os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")  # OSMesa's own thread ends in a traceback
    if util.find_spec("triton"):  # torch's optimisers import it, which crashes once Mesa's LLVM is loaded
        import_module("triton")
    try:
        physics = import_module("dm_control.mujoco").Physics.from_xml_string("<mujoco/>")
        gl = import_module("OpenGL.GL")
        with physics.contexts.gl.make_current() as context:
            name = context.call(gl.glGetString, gl.GL_RENDERER).decode()
        physics.free()
        return name
    except Exception as error:
        advice = "apt install libegl1 libgl1, and leave MUJOCO_GL unset; or libosmesa6, with MUJOCO_GL=osmesa"
        raise RunError(f"dm-control cannot render ({error}). On Debian or Ubuntu: {advice}") from error


def benchmark_envs() -> dict[str, tuple[str, str]]:
    start_opengl()
    return {"_".join(pair): pair for pair in import_module("dm_control.suite").ALL_TASKS}


class Control(gym.Env):
    """A task of the suite. It observes nothing, since the agent sees only its rendering."""

    observation_space, render_mode = gym.spaces.Discrete(1), "rgb_array"

    def __init__(self, domain: str, task: str) -> None:
        self.sim = import_module("dm_control.suite").load(domain, task, task_kwargs={"random": 0})
        self.unstable = import_module("dm_control.rl.control").PhysicsError
        self.camera, spec = 2 if domain == "quadruped" else 0, self.sim.action_spec()
        low, high = (-1, 1) if domain == "lqr" else (spec.minimum, spec.maximum)  # lqr has no bounds
        self.action_space = gym.spaces.Box(low, high, spec.shape, np.float64)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[int, dict]:
        self.sim.task.random.seed(seed or 0)
        for _ in range(100):  # some tasks let the physics settle, which can fail too
            with suppress(self.unstable):
                self.sim.reset()
                return 0, {}
        raise RunError("the physics is unstable from every start")

    def step(self, action: np.ndarray) -> tuple[int, float, bool, bool, dict]:
        try:
            outcome = self.sim.step(action)
        except self.unstable as error:
            warnings.warn(f"an episode ends early. {error}", stacklevel=2)
            return 0, 0.0, True, False, {}
        return 0, float(outcome.reward), outcome.discount == 0, outcome.last(), {}

    def render(self, size: int = 84) -> Any:
        return self.sim.physics.render(size, size, self.camera)

    def close(self) -> None:
        self.sim.physics.free()


def make_env(args: Args, purpose: str) -> "Episodes":
    """84x84 frames, and actions in [-1, 1]."""
    require(args.total_timesteps % args.repeat == 0, f"--total-timesteps must divide by the repeat, {args.repeat}")
    if is_own(args.env):  # with a border, so that no shift pushes a pixel out of sight
        env: Any = fit_frames(make_own_env(args.env, gym.spaces.Box, args.repeat), 74, border=5)
    else:
        require(1000 % args.repeat == 0, "--action-repeat must divide an episode, 1000")
        env = gym.wrappers.RepeatAction(gym.wrappers.TimeLimit(Control(*benchmark_envs()[args.env]), 1000), args.repeat)
        env = fit_frames(gym.wrappers.AddRenderObservation(env), 84, border=0)
    space = env.action_space
    low = np.where(space.bounded_below, space.low, np.where(space.bounded_above, space.high - 2, -1))
    high = np.where(space.bounded_above, space.high, low + 2)  # a missing bound is 2 from the other

    def rescale(action: list[float]) -> np.ndarray:
        require(np.isfinite(action).all(), "the actor's output is not finite", FloatingPointError)
        return (low + (np.reshape(action, space.shape) + 1) / 2 * (high - low)).clip(low, high).astype(space.dtype)

    env = gym.wrappers.TransformAction(env, rescale, gym.spaces.Box(-1, 1, (low.size,)))
    return Episodes(env, STACK, args.seed, purpose)


def make_own_env(name: str, actions: type, repeat: int = 1) -> gym.Env:
    """Any Gymnasium environment with this kind of actions, seen through its rendering if it gives no image."""
    env: Any = gym.make(name)
    advice = "rqdia_drq_dmc.py takes a Box, and adat_rainbow.py and the other two take Discrete"
    require(isinstance(env.action_space, actions), f"{name} has {type(env.action_space).__name__} actions. {advice}")
    space = env.observation_space
    limits = isinstance(space, gym.spaces.Box) and len(space.shape) in (2, 3) and (space.low.min(), space.high.max())
    if not (image := limits in [(0, 1), (0, 255)]):
        advice = "Observe a Box [H, W] or [H, W, C] of 0..255 or 0..1, or list rgb_array in metadata['render_modes']"
        require("rgb_array" in env.metadata.get("render_modes", []), f"{name} gives no image. {advice}")
        env.close()
        env = gym.make(name, render_mode="rgb_array")
        env.reset(seed=0)
        env.render()  # MuJoCo places its camera now, and so not after an unseeded reset
    if start := getattr(env.action_space, "start", 0):
        env = gym.wrappers.TransformAction(env, lambda a: a + start, gym.spaces.Discrete(env.action_space.n))
    env = gym.wrappers.RepeatAction(env, repeat)
    return env if image else gym.wrappers.AddRenderObservation(env)


def fit_frames(env: Any, size: int, border: int) -> gym.Env:
    """Turn images of any size and layout into square frames [C, H, W] of 0..255, with a black border."""
    white = env.observation_space.high
    scale = 255 / float(white.max())

    def fit(image: np.ndarray) -> np.ndarray:
        x = torch.tensor(np.atleast_3d(image).astype(np.float32)) * scale
        require(x.min() >= 0 and x.max() <= 255, "an image lies outside the bounds of its observation_space")
        x = x.permute(2, 0, 1) if x.shape[2] <= max(x.shape[0], 4) else x  # unless channels come first already
        return F.pad(F.adaptive_avg_pool2d(x, size), [border] * 4).round().byte().numpy()

    return gym.wrappers.TransformObservation(env, fit, gym.spaces.Box(0, 255, fit(white).shape, np.uint8))


class Episodes(gym.Wrapper):
    """Stacks frames, seeds each episode and records its actions. Playing them again resumes the episode."""

    action_space: Any

    def __init__(self, env: Any, stack: int, seed: int, purpose: str) -> None:
        channels, h, w = env.observation_space.shape
        env = gym.wrappers.FrameStackObservation(env, stack)
        super().__init__(gym.wrappers.ReshapeObservation(env, (stack * channels, h, w)))
        self.entropy, self.episode = [seed, *purpose.encode()], -1  # no two runs or purposes share seeds

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        self.episode += 1
        rng = np.random.default_rng([*self.entropy, *f" {self.episode}".encode()])
        self.seed, self.actions, self.score = int(rng.integers(2**31) if seed is None else seed), list[Any](), 0.0
        self.obs, info = self.env.reset(seed=self.seed, options=options)
        return self.obs, info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        self.actions.append(action)
        self.score += float(reward)
        return self.obs, float(reward), terminated, truncated, info

    def state_dict(self) -> dict[str, Any]:
        return dict(episode=self.episode, seed=self.seed, actions=self.actions, obs=torch.tensor(self.obs))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.episode = state["episode"] - 1
        self.reset(seed=state["seed"])
        ended = any(terminated or truncated for _, _, terminated, truncated, _ in map(self.step, state["actions"]))
        if ended or not np.array_equal(self.obs, state["obs"].numpy()):
            warnings.warn("the episode cannot be replayed from its seed, so a new one begins", stacklevel=2)
            self.reset()


# ---- Agent and training ----


def require_bf16(args: Args, device: torch.device) -> None:
    cpu = device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
    native = not args.bf16 or cpu or (device.type == "cuda" and torch.cuda.is_bf16_supported(False))
    require(native, f"this {device.type} has no bfloat16 instructions, so --bf16 would be slower. Leave it out")


class Agent(nn.Module):
    def __init__(self, args: Args, obs_shape: Any, action_dim: int, device: torch.device) -> None:
        super().__init__()
        self.args, self.device, self.target_entropy = args, device, -action_dim
        self.actor = Actor(action_dim).apply(initialise)
        self.critic = Critic(obs_shape[0], action_dim).apply(initialise)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.initial_alpha)))
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.autocast = partial(torch.autocast, device.type, torch.bfloat16, enabled=args.bf16)
        adam = partial(torch.optim.Adam, lr=args.learning_rate, fused=True, capturable=args.cudagraphs)
        temperature: Any = {"params": [self.log_alpha], "lr": args.alpha_learning_rate, "betas": (0.5, 0.999)}
        self.critic_optimizer = adam(self.critic.parameters())
        self.actor_optimizer = adam([{"params": self.actor.parameters()}, temperature])

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        return self.actor(self.critic.encoder.maps(obs))[0]

    def update_critic(self, replay: Replay) -> tuple[Tensor, dict[str, Tensor]]:
        """One gradient step on the encoder and the Q heads. Returns the batch's states too, for the actor."""
        args, slots = self.args, replay.sample()
        obs, next_obs = replay.observations(slots), replay.observations((slots + 1) % replay.capacity)
        views = torch.cat([obs, random_shift(obs)])  # [2N, C, H, W]: clean, then shifted
        next_views = torch.cat([next_obs, random_shift(next_obs)])

        with torch.no_grad(), self.autocast():  # y = r + gamma (min Q' - alpha log pi), averaged over views
            next_actions, log_probs = self.actor(self.critic.encoder.maps(next_views))
            next_q = self.target(self.target.encoder(next_views), next_actions).amin(0)
            next_values = (next_q - self.log_alpha.exp() * log_probs).view(2, -1).mean(0)
            targets = replay.rewards[slots] + replay.discounts[slots] * next_values

        with self.autocast():
            features, actions = self.critic.encoder(views), replay.actions[slots]
            q = self.critic(features, actions.repeat(2, 1)).view(2, 2, -1)  # [critics, views, N]
            loss = ((q - targets) ** 2).mean(2).sum()
            logs = {"qf_loss": loss, "q_values": q.mean()}
            if args.aux == "rqdia":
                clean, shifted = features.chunk(2)
                logs["aux_loss"] = rqdia_term(self.critic, clean, shifted, actions, args)
                loss = loss + args.aux_coef * logs["aux_loss"]

        self.critic_optimizer.zero_grad()
        loss.backward()
        self.critic_optimizer.step()
        return obs, {name: value.detach() for name, value in logs.items()}

    def update_actor(self, obs: Tensor) -> dict[str, Tensor]:
        """One gradient step on the actor and the temperature, from the clean view."""
        with self.autocast():
            with torch.no_grad():  # only the critic's loss trains the convolutions
                maps = self.critic.encoder.maps(obs)
                features = self.critic.encoder.trunk(maps)
            actions, log_probs = self.actor(maps)
            q = self.critic(features, actions).amin(0)  # the more doubtful critic's
        alpha, entropy = self.log_alpha.exp(), -log_probs.mean()
        actor_loss = -q.mean() - alpha.detach() * entropy
        alpha_loss = alpha * (entropy.detach() - self.target_entropy)  # alpha falls while entropy is too high

        self.actor_optimizer.zero_grad()
        (actor_loss + alpha_loss).backward(inputs=[*self.actor.parameters(), self.log_alpha])  # not the Q heads
        self.actor_optimizer.step()
        logs = {"actor_loss": actor_loss, "alpha_loss": alpha_loss, "alpha": alpha, "entropy": entropy}
        return {name: value.detach() for name, value in logs.items()}

    @torch.no_grad()
    def update_target(self) -> None:
        for (name, target), online in zip(self.target.named_parameters(), self.critic.parameters(), strict=True):
            target.lerp_(online, self.args.encoder_tau if name.startswith("encoder") else self.args.tau)


def evaluate(agent: Agent, args: Args, on_step: Callable[[Episodes], Any]) -> dict[str, list[float]]:
    """Returns of whole episodes under the policy's mean action."""
    returns = []
    with make_env(args, "evaluate") as env:
        for _ in range(args.eval_episodes):
            obs, done = env.reset()[0], False
            while not done:
                on_step(env)
                action = agent.act(torch.as_tensor(obs[None], device=agent.device))[0]
                obs, _, terminated, truncated, _ = env.step(action.tolist())
                done = terminated or truncated
            returns.append(env.score)
    return {"returns": returns}


def train(args: Args) -> float:
    """Train, or continue the run with these settings, and return its score."""
    with Run(args) as run:
        env = run.enter_context(make_env(run.args, "train"))
        args, device, obs_shape, (action_dim,) = run.args, run.device, env.reset()[0].shape, env.action_space.shape
        require_bf16(args, device)
        agent, replay = Agent(args, obs_shape, action_dim, device), Replay(args, obs_shape, action_dim).to(device)
        act, update_actor = run.graphed(agent.act), run.graphed(agent.update_actor)
        update_critic = run.graphed(partial(agent.update_critic, replay))
        parts = dict(agent=agent, critic_optimizer=agent.critic_optimizer, actor_optimizer=agent.actor_optimizer)
        renderer = "" if is_own(args.env) else f", renderer {start_opengl()}"
        if (score := run.resume(parts | dict(replay=replay, env=env), renderer)) is not None:
            return score
        if args.total_timesteps <= args.learning_starts * args.repeat:
            warnings.warn("the budget ends before --learning-starts, so nothing will be learnt", stacklevel=2)

        obs, losses = torch.as_tensor(env.obs, device=device), dict[str, Tensor]()
        for step in range(run.step // args.repeat + 1, args.total_timesteps // args.repeat + 1):  # agent steps
            if run.step % args.eval_frequency < args.repeat or run.step in (100_000, 500_000):
                run.evaluate(agent)  # as it is after the step before

            if not env.actions:  # an episode's first step
                replay.start_episode(obs)
            learning = step > args.learning_starts
            action = act(obs[None])[0] if learning else torch.rand(action_dim, device=device) * 2 - 1
            next_obs, reward, terminated, truncated, _ = env.step(action.tolist())
            obs = torch.as_tensor(next_obs, device=device)
            replay.add(action, reward, obs, terminated)
            if terminated or truncated:
                length = len(env.actions) * args.repeat
                run.log(step * args.repeat, "charts", episodic_return=env.score, episodic_length=length)
                obs = torch.as_tensor(env.reset()[0], device=device)

            if learning:
                states, logs = update_critic()
                losses |= logs | (update_actor(states) if step % args.policy_frequency == 0 else {})
                if step % args.target_network_frequency == 0:
                    agent.update_target()
                if step % 50 == 0:
                    run.log(step * args.repeat, "losses", **losses)
            run.end_step(step * args.repeat)  # saves or stops if that is due, and seeds torch for the next step

        run.evaluate(agent)
        return run.finish(agent)


# ---- Plumbing, the same in all four scripts: nothing below is about the algorithm ----

FORMAT = 2  # of the files in a run folder
SOURCE = Path(__file__).read_text("utf-8")  # read now, since the file may be edited while it runs
CHECKPOINT_SECONDS = 300


class RunError(Exception):
    """A fault that the user can mend."""


def require(condition: object, message: str, kind: type[Exception] = RunError) -> None:
    if not condition:
        raise kind(message)


def check_flags(args: Args, names: str, low: float, high: float = math.inf) -> None:
    for name in names.split():
        value, flag = getattr(args, name), "--" + name.replace("_", "-")
        valid = value is None or (low <= value <= high and value < math.inf)
        require(valid, f"{flag} must be from {low} to {high}, not {value}")


def is_own(name: str) -> bool:
    """Whether this is the Gymnasium id of an environment from outside the benchmark."""
    return ":" in name or (name in gym.registry and "ale_py" not in str(gym.spec(name).entry_point))


def find_env(typed: str) -> str:
    """The environment that was meant, whatever the case and the punctuation."""
    module, _, name = typed.strip().rpartition(":")
    if module and not re.fullmatch(AFFIXES, module):
        sys.path.insert(0, os.getcwd())
        return import_module(module.removesuffix(".py").replace("/", ".").strip(".")).__name__ + ":" + name
    if is_own(name := {each.lower(): each for each in gym.registry}.get(name.lower(), name)):
        return name
    simplify = partial(re.sub, AFFIXES + r"|-v\d$|[\W_]", "")
    known, key = {simplify(each): each for each in benchmark_envs()}, simplify(name.lower())
    nearest = ", ".join(get_close_matches(name, [*known.values(), *filter(is_own, gym.registry)], cutoff=0))
    require(key in known, f"--env {typed!r} is unknown. Near it: {nearest}. For a package's ids, write package:Id-v0")
    return known[key]


def digest(value: object) -> str:
    return sha256(json.dumps(value).encode()).hexdigest()[:8]


def read(path: Path) -> dict[str, Any]:
    with suppress(Exception):
        if path.suffix == ".json":
            found = json.loads(path.read_bytes())
        elif ZipFile(path).testzip() is None:  # torch does not verify checksums
            found = torch.load(path, weights_only=True, mmap=True)
        if found.keys() >= {"format", "script", "args"}:
            return found
    raise RunError(f"{path} is damaged, or not from this program. Move its whole folder away")


def write(path: Path, content: dict[str, Any]) -> None:
    """All or nothing: a kill or a full disk leaves the file as it was."""
    try:
        with (temporary := path.with_suffix(".tmp")).open("wb") as file:
            if path.suffix == ".json":
                file.write(json.dumps(content).encode() + b"\n")
            else:
                torch.save(tree_map_only(Tensor, lambda x: x.cpu(), content), file)
            file.flush()
            os.fsync(file)
        temporary.replace(path)
    except (OSError, RuntimeError) as error:
        temporary.unlink(missing_ok=True)
        raise RunError(f"cannot write {path}. Is the disk full? ({error.__context__ or error})") from error


class Run(ExitStack):
    """A run's folder, which belongs to its settings and its code. `with` lets go of lock, logs and signals."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args = replace(args, env=find_env(args.env))
        for name, kind in Args.__annotations__.items():  # NumPy's numbers, 1e5 and the like become plain ones
            value = value.item() if hasattr(value := getattr(args, name), "item") else value
            setattr(args, name, kind(value) if kind in (int, float) and value % 1 == 0 else value)
            require(get_origin(kind) is not Literal or value in get_args(kind), f"{name} must be {kind}")
        settings, defaults = json.loads(json.dumps([vars(args), vars(Args())], default=str))
        for name in ("run_dir", "allow_edits", "track", "cuda", "cudagraphs"):
            del settings[name], defaults[name]
        changed = sorted((k, v) for k, v in settings.items() if v != defaults[k] or k == "exp_name")
        self.prefix = re.sub(r"[^\w.+-]", "_", f"{args.env}__{args.exp_name[:48]}__{args.seed}__")
        self.folder = Path(args.run_dir or f"runs/{self.prefix}{digest([SCRIPT, changed])}").expanduser()
        self.header: Any = dict(format=FORMAT, script=SCRIPT, file=Path(__file__).name, args=settings)
        self.header |= dict(defaults=defaults, code=digest(SOURCE))
        if ":" in args.env:  # the modules that register and that define the user's environment are code too
            maker = gym.spec(args.env.partition(":")[2]).entry_point
            modules = [(x if isinstance(x, str) else x.__module__).partition(":")[0] for x in (args.env, maker)]
            self.header["code"] += "+" + digest([Path(getfile(import_module(m))).read_text("latin-1") for m in modules])
        self.progress: Any = dict(id=os.urandom(6).hex(), trained_by=[], evaluations=[], wall_seconds=0)
        self.step, self.device = 0, torch.device("cuda" if args.cuda and torch.cuda.device_count() else "cpu")
        self.stop: BaseException | None = None  # a reason to leave at the next chance

    def __enter__(self) -> "Run":
        gpus = [0] if self.device.type == "cuda" else []
        require(not gpus or torch.cuda.is_available(), "torch cannot use the GPU: update its driver, or --no-cuda")
        self.enter_context(torch.random.fork_rng(gpus))
        torch.manual_seed(self.args.seed)
        return self

    def graphed(self, function: Callable) -> Callable:
        """With --cudagraphs, record `function` once and replay it. Only tensors may change between calls."""
        if self.args.cudagraphs and self.device.type == "cuda":
            return import_module("tensordict.nn").CudaGraphModule(function, warmup=3)
        return function

    def stored(self) -> dict[str, Any]:
        """The folder's result, or else its checkpoint, or nothing. What belongs to another run is refused."""
        for path in self.folder.parent.glob(f"{self.prefix}*/settings.json"):  # named by another hash
            require(b'"format": 1,' not in path.read_bytes(), f"format 1: run tools/migrate.py on {path.parent}")
        paths = [self.folder / name for name in ("result.json", "checkpoint.pt", "model.pt", "settings.json")]
        files = [read(path) for path in paths if path.exists()]
        if found := next((file for file in files if file.keys() & {"score", "parts", "weights"}), {}):
            require(found["format"] == FORMAT, f"format {found['format']}: run tools/migrate.py on {self.folder}")
            ours = {"script": SCRIPT} | self.header["args"]
            theirs = self.header["defaults"] | found | found["args"]
            changed = ", ".join(f"{k}={theirs[k]} (now {v})" for k, v in ours.items() if theirs[k] != v)
            refusal = "For a new run, choose another --exp-name (or --run-dir, if you gave one)"
            require(not changed, f"{self.folder} holds a run with {changed}. {refusal}")
            require("weights" not in found, f"{self.folder} has a model but no result. {refusal}")
            refusal = f"{self.folder} is from other code. {refusal}. To treat it as the same: --allow-edits"
            require(found["code"] == self.header["code"] or self.args.allow_edits, refusal)
        return found

    def resume(self, parts: dict[str, Any], note: str = "") -> float | None:
        """Lock the folder and restore `parts` from it. Returns the score if the run is finished already."""
        args, folder = self.args, self.folder
        print(f"{args.method} on {args.env}, device {self.device}{note}, run folder {folder}", flush=True)
        try:
            self.enter_context(filelock.FileLock(folder / ".lock", timeout=0, fallback_to_soft=False))
        except OSError as error:  # a file system without flock gets a lock file instead
            require(not isinstance(error, filelock.Timeout), f"another process is running in {folder}")
            self.enter_context(filelock.SoftFileLock(folder / "running.lock", timeout=0))
        self.parts, found = parts, self.stored()
        if "score" in found:
            print(f"Finished already, so nothing was trained. Score {found['score']:g}. Results: {folder}")
            return found["score"]
        self.step, self.progress = found.get("step", 0), {k: found.get(k, v) for k, v in self.progress.items()}
        for name, state in found.get("parts", {}).items():
            if "param_groups" in state:  # an optimiser keeps its own options, and lets go of the mapped file
                state = parts[name].state_dict() | {"state": copy.deepcopy(state["state"])}
            parts[name].load_state_dict(state)
        self.begin()
        return None

    def begin(self) -> None:
        """Keep the settings and the code, open the logs, and turn signals into requests to stop."""
        self.progress["trained_by"] = list(dict.fromkeys([*self.progress["trained_by"], self.header["code"]]))
        write(self.folder / "settings.json", self.header)
        (self.folder / f"script.{digest(SOURCE)}.py").write_text(SOURCE, "utf-8")
        if self.args.track:
            run = dict(id=self.progress["id"], name=self.folder.name, config=self.header["args"], dir=self.folder)
            self.callback(import_module("wandb").init(**run, resume="allow", sync_tensorboard=True).finish)
        # TensorBoard drops what an earlier process logged after its last checkpoint.
        self.writer = self.enter_context(SummaryWriter(self.folder, purge_step=self.step and self.step + 1))
        self.writer.add_text("hyperparameters", "    " + json.dumps(self.header["args"]), self.step)
        self.bar = self.enter_context(tqdm(total=self.args.total_timesteps, initial=self.step, smoothing=0))
        with suppress(ValueError):  # only the main thread can listen
            for number in (s for s in signal.Signals if re.fullmatch("SIG(INT|TERM|HUP|USR.|XCPU)", s.name)):
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):  # not under nohup
                    before = signal.signal(number, lambda n, _: setattr(self, "stop", KeyboardInterrupt(n)))
                    self.callback(signal.signal, number, before)
        self.saved = time.monotonic()
        self.end_step(self.step)

    def log(self, step: int, group: str = "", **scalars: Any) -> None:
        try:
            self.bar.update(step - self.bar.n)
            for name, value in scalars.items():
                require(math.isfinite(value), f"{name} is not finite at step {step}", FloatingPointError)
                self.writer.add_scalar(f"{group}/{name}", float(value), step)
            if group == "losses":
                self.writer.add_scalar("charts/SPS", (step - self.bar.initial) / self.bar.format_dict["elapsed"], step)
        except OSError as error:  # a full disk or a closed pipe must not cost the work since the last save
            self.stop = self.stop or error

    def end_step(self, step: int, save: bool = False) -> None:
        """Between steps all parts agree, so this is where a run saves and stops."""
        self.step = step
        self.log(step)
        torch.manual_seed(hash((self.args.seed, step)))  # so a checkpoint needs no generator's state
        if (stop := self.stop) or save or time.monotonic() - self.saved > CHECKPOINT_SECONDS:
            finite = all(weight.isfinite().all() for weight in self.parts["agent"].parameters())
            require(finite, f"a weight is not finite at step {step}", FloatingPointError)
            self.progress["wall_seconds"] += time.monotonic() - self.saved
            self.saved, parts = time.monotonic(), {name: part.state_dict() for name, part in self.parts.items()}
            write(self.folder / "checkpoint.pt", self.header | self.progress | dict(step=step, parts=parts))
        if stop:
            raise stop

    def evaluate(self, agent: Agent) -> None:
        """Not at step 0, and once at any other, however often the run is stopped and resumed there."""
        if self.step > max((each["step"] for each in self.progress["evaluations"]), default=0):
            results = evaluate(agent.eval(), self.args, lambda _: self.end_step(self.step) if self.stop else None)
            agent.train()
            self.log(self.step, "eval", **{f"episodic_{key[:-1]}": np.mean(x) for key, x in results.items()})
            self.progress["evaluations"].append({"step": self.step} | results)
            self.end_step(self.step, save=True)

    def finish(self, agent: Agent) -> float:
        """Write the model and the result, whose score is the last evaluation's mean."""
        args, score = self.args, float(np.mean(self.progress["evaluations"][-1]["returns"]))
        names = "torch numpy gymnasium ale-py procgen procgen-mirror dm-control mujoco".split()
        versions = {name: each.version for name in names for each in metadata.distributions(name=name)}
        result = dict(method=args.method, env=args.env, own_env=is_own(args.env), seed=args.seed, steps=self.step)
        result |= dict(score=score, device=str(self.device), versions=versions | {"python": sys.version.split()[0]})
        write(self.folder / "model.pt", self.header | {"weights": agent.state_dict()})
        write(self.folder / "result.json", self.header | result | self.progress)
        (self.folder / "checkpoint.pt").unlink()
        self.bar.close()
        print(f"Score {score:g} at step {self.step}. Results: {self.folder}")
        return score


def main() -> None:
    torch.set_flush_denormal(True)  # Adam's moments for idle units decay to denormals, which a CPU is slow on
    warnings.filterwarnings("ignore", "The value of the smallest subnormal")  # NumPy's remark on that
    torch.set_float32_matmul_precision("high")  # TF32 on a GPU, which convolutions use already
    torch.backends.cudnn.benchmark = True
    try:
        train(tyro.cli(Args))
    except KeyboardInterrupt as stop:
        print("Stopped. The same command continues the run.", file=sys.stderr)
        sys.exit(128 + (stop.args or [signal.SIGINT])[0])
    except (RunError, FloatingPointError, OSError, ModuleNotFoundError, gym.error.Error) as error:
        sys.exit(f"error: {error}")
    except (RuntimeError, MemoryError) as error:
        if re.search("allocate memory|out of memory|bad_alloc|MemoryError", repr(error)):
            sys.exit("error: out of memory. Lower the size of the buffer, of a batch or of the rollout")
        if "loading state_dict" in str(error):
            sys.exit("error: the checkpoint does not fit the edited code. For a new run, choose another --exp-name")
        raise


if __name__ == "__main__":
    main()
