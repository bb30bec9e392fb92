# /// script
# requires-python = ">=3.10,<3.13"
# dependencies = ["torch>=2.11", "gymnasium>=1.4", "dm-control>=1.0.50",
#                 "tyro>=1.0", "pydantic>=2.10", "tensorboard>=2.21", "tqdm>=4.66", "filelock>=3.32"]
# ///
"""rQdia + DrQ on the DeepMind Control Suite, from pixels.

Moving a frame by a few pixels changes nothing about the task, so it should change no Q-value. DrQ asks that
only of the action that was taken. rQdia asks it of many: it pairs every state of a batch with every action
of the batch, and penalises any difference between the Q-values of the clean and of the shifted state.

Lerman and Bi, "rQdia: Regularizing Q-Value Distributions With Image Augmentation", 2025. arXiv:2506.21367
    python rqdia_drq_dmc.py --env cheetah_run              # the paper's setting
    python rqdia_drq_dmc.py --env cheetah_run --aux none   # its baseline, DrQ
Shapes: N states, M actions, P pairs of them, C channels, H x W pixels, D features, A action dimensions.
"""

import copy
import json
import os
import random
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from hashlib import sha256
from importlib import import_module, metadata, util
from pathlib import Path
from typing import Annotated, Any, Literal

os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # torch's idle threads sleep soon, so runs can share cores

import gymnasium as gym
import numpy as np
import torch
import torch._dynamo  # Adam would load it later, and with it triton, which crashes if OpenGL came first
import torch.nn.functional as F
import tyro
from filelock import FileLock
from gymnasium import spaces, wrappers
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, TypeAdapter
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm, trange

SCRIPT = "rqdia_drq_dmc"  # tells the tools what kind of agent this is, so a copy keeps it
Fraction = Annotated[float, Field(ge=0, le=1)]


class RunError(ValueError):
    """A fault that the user can mend."""


def require(condition: Any, message: str, kind: type = RunError) -> None:
    if not condition:
        raise kind(message)


@dataclass(config={"extra": "forbid", "allow_inf_nan": False})
class Args:
    env: Annotated[str, tyro.conf.arg(aliases=["--env-id"])] = "cheetah_run"  # domain_task, or a Gymnasium id
    seed: NonNegativeInt = 1  # of the weights, the sampling and the episodes
    exp_name: str = Path(__file__).stem  # a name for the experiment, part of the run folder's
    run_dir: Path | None = None  # by default a new folder under runs/; name a stopped run's to continue it
    allow_edits: bool = False  # continue a run although this file has changed since
    checkpoint_seconds: NonNegativeFloat = 120  # at least, between checkpoints
    track: bool = False  # log to Weights & Biases too
    cuda: bool = True  # train on a GPU if there is one
    cudagraphs: bool = False  # on a GPU, replay acting and updates as CUDA graphs
    bf16: bool = False  # run the hidden layers in bfloat16, which is faster where the hardware has it
    total_timesteps: PositiveInt = 500_000  # the budget in control steps (agent steps x action repeat)
    eval_frequency: PositiveInt = 100_000  # control steps between evaluations; also at 100k, 500k and the end
    eval_episodes: PositiveInt = 10  # episodes in an evaluation
    action_repeat: PositiveInt | None = None  # control steps in an agent step; by default 2 to 8 by task

    aux: Literal["rqdia", "none"] = "rqdia"  # the auxiliary loss
    aux_coef: NonNegativeFloat = 1.0  # its weight
    rqdia_action_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0  # M / N: the share of actions paired
    rqdia_min_q: bool = False  # compare the smaller critic's values (Algorithm 1), not each one's (Figure 6)

    buffer_size: PositiveInt = 100_000  # frames that replay holds
    learning_starts: NonNegativeInt = 1_000  # agent steps of random actions before the first update
    batch_size: PositiveInt = 128  # N: samples in an update
    gamma: Fraction = 0.99  # the discount of an agent step
    learning_rate: NonNegativeFloat = 1e-3  # Adam's, for the encoder, the critics and the actor
    alpha_learning_rate: NonNegativeFloat = 1e-4  # for the temperature
    initial_alpha: PositiveFloat = 0.1  # the temperature at the start
    policy_frequency: PositiveInt = 2  # agent steps between updates of the actor and the temperature
    target_network_frequency: PositiveInt = 2  # agent steps between updates of the target network
    tau: Fraction = 0.01  # how far the target's Q heads move in each of those
    encoder_tau: Fraction = 0.05  # how far the target's encoder moves

    @property
    def method(self) -> str:
        return "DrQ+rQdia" if self.aux == "rqdia" else "DrQ"


# ---- The paper's idea: rQdia. Each update of the critic adds rqdia_loss on the TD loss's batch ----
def random_shift(images: Tensor, pad: int = 4) -> Tensor:
    """Move each image [N, C, H, W] by up to `pad` pixels along either axis, repeating its edge."""
    n, _, h, w = images.shape
    rows, columns = torch.randint(2 * pad + 1, (2, n), device=images.device)
    # A view of every image-sized window on the padded image: [N, C, 2 pad + 1, 2 pad + 1, H, W].
    windows = F.pad(images, [pad] * 4, mode="replicate").unfold(2, h, 1).unfold(3, w, 1)
    return windows[torch.arange(n, device=images.device), :, rows, columns]


def rqdia_loss(q_fn: Callable, features: Tensor, aug_features: Tensor, actions: Tensor) -> Tensor:
    """Equation 3: how far Q moves under augmentation, for each state's features [N, D] and action [M, A]."""
    n, m = len(features), len(actions)  # pairs are made of features, so no image is encoded again
    paired_actions = actions.repeat(n, 1)  # [N * M, A]: pair i * M + j is state i with action j
    q = q_fn(features.repeat_interleave(m, dim=0), paired_actions)  # [critics, N * M]
    aug_q = q_fn(aug_features.repeat_interleave(m, dim=0), paired_actions)
    return ((q - aug_q) ** 2).mean(1).sum()  # both sides get a gradient


# ---- Soft Actor-Critic (Haarnoja et al. 2018), with DrQ's two views (Yarats et al. 2021) ----

STACK = 3  # frames in an observation
FEATURES = 50


def squashed_sample(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Actions tanh(u) [N, A] for Gaussian u = mean + std * noise, and their log-densities [N]."""
    u = mean + log_std.exp() * noise
    gaussian = -0.5 * noise**2 - log_std - 0.5 * np.log(2 * np.pi)
    squashing = 2 * (np.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh(u)^2), finite for any u
    return u.tanh(), (gaussian - squashing).sum(1)


@torch.no_grad()
def initialise(layer: Any) -> None:
    if isinstance(layer, nn.Linear):
        nn.init.orthogonal_(layer.weight)
    if isinstance(layer, nn.Conv2d):  # 0 but for the centre tap: "delta-orthogonal" (Xiao et al. 2018)
        nn.init.orthogonal_(layer.weight.zero_()[:, :, 1, 1], gain=2**0.5)
    if hasattr(layer, "bias"):
        layer.bias.zero_()


class OutputLayer(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        # In float32 even with --bf16, which spaces values near 100 by 0.5: rQdia subtracts two of them.
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.to(self.weight.dtype))


def in_pieces(function: Callable, batch: Tensor, size: int) -> Tensor:
    """`function(batch)`, which a CPU computes faster on pieces that fit its cache."""
    return torch.cat([function(piece) for piece in batch.split(size if batch.is_cpu else len(batch))])


def make_trunk() -> nn.Module:
    return nn.Sequential(nn.Linear(32 * 35 * 35, FEATURES), nn.LayerNorm(FEATURES))


def make_head(inputs: int, outputs: int) -> nn.Module:
    hidden = [nn.Linear(inputs, 1024), nn.ReLU(inplace=True), nn.Linear(1024, 1024), nn.ReLU(inplace=True)]
    return nn.Sequential(*hidden, OutputLayer(1024, outputs))


class Encoder(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convs, self.trunk = nn.Sequential(), make_trunk()
        for before, stride in [(channels, 2), (32, 1), (32, 1), (32, 1)]:
            self.convs.extend([nn.Conv2d(before, 32, 3, stride), nn.ReLU(inplace=True)])

    def maps(self, obs: Tensor) -> Tensor:  # pixels in 0..255 [N, C, 84, 84] -> [N, 35 * 35 * 32]
        pixels = obs.contiguous(memory_format=torch.channels_last)  # the fastest layout
        return in_pieces(lambda x: self.convs(x / 255).permute(0, 2, 3, 1).flatten(1), pixels, 16)

    def forward(self, obs: Tensor) -> Tensor:
        return self.trunk(self.maps(obs))  # features, [N, D]


class Critic(nn.Module):
    def __init__(self, channels: int, action_dim: int) -> None:
        super().__init__()
        self.encoder = Encoder(channels)
        self.heads = nn.ModuleList(make_head(FEATURES + action_dim, 1) for _ in range(2))

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        x = torch.cat([features, actions], dim=1)
        return torch.stack([in_pieces(head, x, 1024).squeeze(1) for head in self.heads])  # [2, P]


class Actor(nn.Module):
    def __init__(self, action_dim: int) -> None:
        super().__init__()
        self.trunk, self.head = make_trunk(), make_head(FEATURES, 2 * action_dim)

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Actions and their log-densities, from the critic's feature maps. In eval mode, the mean action."""
        mean, log_std = self.head(self.trunk(maps)).chunk(2, dim=1)
        noise = torch.randn_like(mean) * self.training
        return squashed_sample(mean, -4 + 6 * log_std.tanh(), noise)  # log std in [-10, 2]


class Replay(nn.Module):
    """Uniform replay: a ring of slots, each a frame and the step taken from it, if any."""

    def __init__(self, size: int, obs_shape: Any, action_dim: int) -> None:
        super().__init__()
        self.capacity = size = size + STACK
        self.frames = nn.Buffer(torch.zeros(size, obs_shape[0] // STACK, *obs_shape[1:], dtype=torch.uint8))
        self.ages = nn.Buffer(torch.zeros(size, dtype=torch.long))  # earlier frames of the same episode
        self.actions, self.rewards = nn.Buffer(torch.zeros(size, action_dim)), nn.Buffer(torch.zeros(size))
        self.discounts = nn.Buffer(torch.zeros(size))
        self.drawable = nn.Buffer(torch.zeros(size, dtype=torch.bool))
        self.slot = -1  # of the newest frame

    def add(self, action: Tensor, reward: float, next_obs: Tensor, discount: float) -> None:
        self.actions[self.slot] = action
        self.rewards[self.slot].fill_(reward)  # unlike an assignment, this does not wait for a GPU
        self.discounts[self.slot].fill_(discount)
        self.drawable[self.slot].fill_(True)
        self.add_frame(next_obs, age=self.ages[self.slot] + 1)

    def add_frame(self, obs: Tensor, age: Tensor | int) -> None:
        self.slot = (self.slot + 1) % self.capacity
        self.frames[self.slot] = obs.chunk(STACK)[-1]
        self.ages[self.slot].fill_(age)
        self.drawable[(self.slot + STACK - 1) % self.capacity].fill_(False)  # its stack has just lost a frame

    def observations(self, slots: Tensor) -> Tensor:
        """The stack that ends at each slot, [N, C, H, W]. An episode's first frame fills in for earlier."""
        back = torch.arange(STACK - 1, -1, -1, device=slots.device).minimum(self.ages[slots, None])
        frames = self.frames.index_select(0, (slots[:, None] - back).flatten() % self.capacity)
        return frames.view(len(slots), -1, *frames.shape[2:])

    def sample(self, n: int) -> Tensor:
        counts = self.drawable.cumsum(0)
        draws = torch.rand(n, dtype=torch.float64, device=counts.device) * counts[-1]
        return torch.searchsorted(counts, draws.long() + 1)

    def get_extra_state(self) -> int:
        return self.slot

    def set_extra_state(self, slot: int) -> None:
        self.slot = slot


# ---- Environment ----
def find_game(name: str) -> str | None:
    """The suite's name for the task that is meant, if any."""
    if ":" in name or name in gym.registry:
        return None
    os.environ.setdefault("MUJOCO_GL", "egl" if sys.platform == "linux" else "glfw")  # EGL needs no display
    os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")  # OSMesa's own thread ends in a traceback
    try:
        import_module("dm_control.mujoco").Physics.from_xml_string("<mujoco/>").render(1, 1)
    except Exception as error:
        raise RunError(f"dm-control cannot render: {error}. Try: apt install libegl1 libgl1") from error
    tasks = map("_".join, import_module("dm_control.suite").ALL_TASKS)
    return {task.lower(): task for task in tasks}.get(re.sub(r"\W", "_", name.lower()))


class Control(gym.Env):
    observation_space, render_mode = spaces.Discrete(1), "rgb_array"  # the agent sees only the rendering

    def __init__(self, name: str) -> None:
        suite = import_module("dm_control.suite")
        domain, task = next(pair for pair in suite.ALL_TASKS if "_".join(pair) == name)
        self.sim, self.unstable = suite.load(domain, task, {"random": 0}), suite.control.PhysicsError
        spec, camera = self.sim.action_spec(), 2 if domain == "quadruped" else 0
        self.render = partial(self.sim.physics.render, height=84, width=84, camera_id=camera)  # type: ignore
        low, high = (-1, 1) if domain == "lqr" else (spec.minimum, spec.maximum)  # lqr has no bounds
        self.action_space = spaces.Box(low, high, spec.shape, np.float64)

    def reset(self, *, seed: Any = None, **_: Any) -> tuple:
        self.sim.task.random.seed(seed)
        with suppress(self.unstable):  # some tasks let the physics settle, which can fail too
            return self.sim.reset(), {}
        return self.reset(seed=random.getrandbits(31))

    def step(self, action: np.ndarray) -> tuple:
        with suppress(self.unstable):
            outcome = self.sim.step(action)
            return 0, outcome.reward, outcome.discount == 0, outcome.last(), {}
        tqdm.write("Warning: an episode ends early, as its physics is unstable")
        return 0, 0.0, True, False, {}


def make_own_env(name: str, repeat: int) -> Any:
    sys.path.insert(0, "")  # so that `module:Id-v0` finds a module in the working directory
    try:
        env: Any = gym.make(name.lstrip("./:"))
    except (gym.error.Error, ModuleNotFoundError) as error:
        raise RunError(f"--env {name} is no domain_task, and Gymnasium cannot make it: {error}") from error
    shape, actions = env.observation_space.shape or (), env.action_space
    is_image = len(shape) in (2, 3) and env.observation_space == spaces.Box(0, 255, shape, np.uint8)
    require(is_image and shape[2:] <= shape, f"{name} observes no [H, W, C] of 0..255. See examples/envs.py")
    require(isinstance(actions, spaces.Box) and actions.is_bounded(), f"{name}'s actions are no bounded Box")
    return wrappers.RepeatAction(wrappers.TimeLimit(env, env.spec.max_episode_steps or 27_000), repeat)


def stack_frames(env: Any, count: int, size: int, border: int = 0) -> Any:
    """Observe the last `count` images as one [C, H, W], each resized to `size` and given a black border."""

    def fit(image: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(np.atleast_3d(image).astype(np.float32)).movedim(2, 0)
        return F.pad(F.adaptive_avg_pool2d(x, size), [border] * 4).round().byte().numpy()

    channels, h, w = shape = fit(env.observation_space.high).shape
    env = wrappers.TransformObservation(env, fit, spaces.Box(0, 255, shape, np.uint8))
    return wrappers.ReshapeObservation(wrappers.FrameStackObservation(env, count), (count * channels, h, w))


def make_env(args: Args) -> Any:
    """84x84 frames, and actions in [-1, 1]."""
    task, repeats = find_game(args.env), {"finger_spin": 2, "walker_walk": 2, "cartpole_swingup": 8, None: 1}
    repeat = args.action_repeat or repeats.get(task, 4)
    require(args.total_timesteps % repeat == 0, f"--total-timesteps must divide by the repeat, {repeat}")
    if task:
        require(1000 % repeat == 0, "--action-repeat must divide an episode, 1000")
        env: Any = wrappers.RepeatAction(wrappers.TimeLimit(Control(task), 1000), repeat)
        env = stack_frames(wrappers.AddRenderObservation(env), STACK, 84)
    else:  # the border keeps every pixel in sight under a shift
        env = stack_frames(make_own_env(args.env, repeat), STACK, 74, border=5)
    low, high = env.action_space.low, env.action_space.high

    def rescale(action: np.ndarray) -> np.ndarray:
        return np.clip(low + (action.reshape(low.shape) + 1) / 2 * (high - low), low, high, dtype=low.dtype)

    return wrappers.TransformAction(env, rescale, spaces.Box(-1, 1, (low.size,)))


# ---- Agent and training ----
class Agent(nn.Module):
    def __init__(self, args: Args, obs_shape: Any, action_dim: int, device: torch.device) -> None:
        super().__init__()
        self.args, self.device, self.target_entropy = args, device, -action_dim
        self.actor = Actor(action_dim).apply(initialise)
        self.critic = Critic(obs_shape[0], action_dim).apply(initialise)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(args.initial_alpha).log())
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.autocast = partial(torch.autocast, device.type, torch.bfloat16, enabled=args.bf16)
        adam = partial(torch.optim.Adam, lr=args.learning_rate, fused=True, capturable=args.cudagraphs)
        temperature: Any = {"params": [self.log_alpha], "lr": args.alpha_learning_rate, "betas": (0.5, 0.999)}
        self.critic_optimizer = adam(self.critic.parameters())
        self.actor_optimizer = adam([{"params": self.actor.parameters()}, temperature])

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        return self.actor(self.critic.encoder.maps(obs))[0]

    def update_critic(self, replay: Replay) -> tuple:
        """One gradient step on the encoder and the Q heads. Returns the batch's states too, for the actor."""
        args = self.args
        slots = replay.sample(args.batch_size)
        obs, next_obs = replay.observations(slots), replay.observations((slots + 1) % replay.capacity)
        views = torch.cat([obs, random_shift(obs)])  # [2N, C, H, W]: clean, then shifted
        next_views, actions = torch.cat([next_obs, random_shift(next_obs)]), replay.actions[slots]

        with torch.no_grad(), self.autocast():  # y = r + gamma (min Q' - alpha log pi), averaged over views
            next_actions, log_probs = self.actor(self.critic.encoder.maps(next_views))
            next_q = self.target(self.target.encoder(next_views), next_actions).amin(0)
            next_values = (next_q - self.log_alpha.exp() * log_probs).view(2, -1).mean(0)
            targets = replay.rewards[slots] + replay.discounts[slots] * next_values

        with self.autocast():
            clean, shifted = self.critic.encoder(views).chunk(2)  # features, [N, D]
            q = torch.cat([self.critic(clean, actions), self.critic(shifted, actions)])  # [4, N]
            loss = ((q - targets) ** 2).mean(1).sum()  # over both critics and both views
            logs = {"qf_loss": loss, "q_values": q.mean()}
            if args.aux == "rqdia":  # continuous actions cannot be listed, so the batch's own stand for all
                q_fn = (lambda *pairs: self.critic(*pairs).amin(0, True)) if args.rqdia_min_q else self.critic
                m = max(1, round(args.rqdia_action_fraction * len(actions)))
                logs["aux_loss"] = rqdia_loss(q_fn, clean, shifted, actions[:m])
                loss = loss + args.aux_coef * logs["aux_loss"]
        self.critic_optimizer.zero_grad()
        loss.backward()
        self.critic_optimizer.step()
        return obs, {name: value.detach() for name, value in logs.items()}

    def update_actor(self, obs: Tensor) -> dict:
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
        (actor_loss + alpha_loss).backward(inputs=[*self.actor.parameters(), self.log_alpha])
        self.actor_optimizer.step()
        logs = dict(actor_loss=actor_loss, alpha_loss=alpha_loss, alpha=alpha, entropy=entropy)
        return {name: value.detach() for name, value in logs.items()}

    @torch.no_grad()
    def update_target(self) -> None:
        for name, target in self.target.named_parameters():
            tau = self.args.encoder_tau if "encoder" in name else self.args.tau
            target.lerp_(self.critic.get_parameter(name), tau)


def reseed(purpose: str) -> int:
    """Seed torch, NumPy and Python from this text alone, and return a seed for an episode."""
    seed = random.Random(purpose).getrandbits(31)
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(seed)
    return seed


@contextmanager
def own_randomness(purpose: str) -> Iterator:
    """Seed what happens inside, and leave the caller's random numbers as they were."""
    with torch.random.fork_rng([0] if torch.cuda.is_initialized() else []), ExitStack() as undo:
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(random.setstate, random.getstate())
        reseed(purpose)
        yield


def evaluate(agent: Agent, args: Args) -> dict:
    """Returns of whole episodes under the policy's mean action."""
    returns = [0.0] * args.eval_episodes
    with own_randomness(f"evaluate {args.seed}"), make_env(args) as env:
        for episode in trange(args.eval_episodes, desc="Evaluating", leave=False):
            obs, _ = env.reset(seed=reseed(f"evaluate {args.seed} {episode}"))
            terminated = truncated = False
            while not (terminated or truncated):
                action = agent.act(torch.as_tensor(obs[None], device=agent.device))[0]
                obs, reward, terminated, truncated, _ = env.step(action.cpu().numpy())
                returns[episode] += float(reward)
    return {"returns": returns}


def train(args: Args) -> float:
    """Train, and return the last evaluation's mean."""
    args = Args(**dict(vars(args), env=find_game(args.env) or args.env))  # type: ignore
    device = torch.device("cuda" if args.cuda and torch.cuda.device_count() else "cpu")
    has_bf16 = device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
    require(has_bf16 or not args.bf16, "this CPU has no bfloat16 instructions, so --bf16 would be slower")
    with own_randomness(f"weights {args.seed}"), make_env(args) as env, Run() as run:
        (action_dim,), repeat = env.action_space.shape, env.get_wrapper_attr("num_repeats")
        agent = Agent(args, env.observation_space.shape, action_dim, device)
        size = min(args.buffer_size, 2 * args.total_timesteps // repeat)  # a step fills two slots at most
        replay = Replay(size, env.observation_space.shape, action_dim).to(device)
        act, update_critic, update_actor = agent.act, partial(agent.update_critic, replay), agent.update_actor
        if args.cudagraphs and device.type == "cuda":  # a replay runs no Python: only tensors may change
            graphed = partial(import_module("tensordict.nn").CudaGraphModule, warmup=3)
            act, update_critic, update_actor = graphed(act), graphed(update_critic), graphed(update_actor)
        optimizers = dict(critic_optimizer=agent.critic_optimizer, actor_optimizer=agent.actor_optimizer)
        if (score := run.open(args, agent=agent, replay=replay, **optimizers)) is not None:
            return score

        done = True
        for step in range(run.step + repeat, args.total_timesteps + 1, repeat):  # in control steps
            if done:  # between episodes, a checkpoint needs no simulator's or generator's state
                run.checkpoint(step - repeat)
                next_obs, _ = env.reset(seed=reseed(f"train {args.seed} {step}"))
                obs, rewards = torch.as_tensor(next_obs, device=device), []
                replay.add_frame(obs, age=0)

            agent_step = step // repeat
            learning = agent_step > max(args.learning_starts, 1)
            action = act(obs[None])[0] if learning else torch.rand(action_dim, device=device) * 2 - 1
            forces = action.cpu().numpy()
            if learning:  # a GPU does this while the simulator steps
                states, losses = update_critic()
                if agent_step % args.policy_frequency == 0:
                    losses |= update_actor(states)
                if agent_step % args.target_network_frequency == 0:
                    agent.update_target()
                if agent_step % 50 == 0:
                    run.log(step, "losses", **losses)

            next_obs, reward, terminated, truncated, _ = env.step(forces)
            obs = torch.as_tensor(next_obs, device=device)
            rewards.append(reward)
            replay.add(action, reward, obs, 0 if terminated else args.gamma)  # a time limit is no terminal
            run.bar.update(repeat)
            if done := terminated or truncated:
                run.log_episode(step, sum(rewards), len(rewards) * repeat)

            due = step % args.eval_frequency < repeat or step in (100_000, 500_000)
            if due and step < args.total_timesteps:
                run.log_evaluation(step, evaluate(agent.eval(), args))
                agent.train()
        return run.finish(args.total_timesteps, evaluate(agent.eval(), args))


# ---- The run folder, the same in all four scripts. After any stop, a run can go on from its checkpoint ----

SOURCE = Path(__file__).read_text("utf-8")  # read now, since the file may be edited while it runs
CODE = sha256(json.dumps(SOURCE).encode()).hexdigest()[:8]
NOT_SETTINGS = {"run_dir", "allow_edits", "checkpoint_seconds", "track", "cuda", "cudagraphs"}
settings = partial(TypeAdapter(Args).dump_python, mode="json", exclude=NOT_SETTINGS)
load = partial(torch.load, map_location="cpu", weights_only=True, mmap=True)
bytes(30_000_000)  # once so large a block is freed, glibc reuses tensors' memory, which is much faster


class Run(ExitStack):
    def open(self, args: Args, **parts: Any) -> Any:
        """Take a new folder, or restore `parts` from --run-dir. Returns the score if that run is finished."""
        require(not args.track or util.find_spec("wandb"), "--track needs: pip install wandb")
        self.args, self.parts, self.saved = args, parts, time.time()
        name = re.sub(r"[^\w.+-]", "_", f"{args.env}__{args.exp_name:.48}__{args.seed}__{self.saved:.6f}")
        self.folder = folder = Path(args.run_dir or f"runs/{name}").expanduser()
        self.header = dict(format=3, script=SCRIPT, file=Path(__file__).name, code=CODE, args=settings(args))
        found: Any = self.header | dict(step=0, id=str(self.saved), evaluations=[], parts={})
        try:
            self.enter_context(FileLock(path := folder / ".lock", timeout=0))
            for name in ("model.pt", "checkpoint.pt", "result.json"):
                if (path := folder / name).exists():
                    saved = load(path) if ".pt" in name else json.loads(path.read_bytes())
                    found |= saved | {"args": settings(Args()) | saved["args"]}
        except Exception as error:
            raise RunError(f"cannot use {path}, which may be locked or damaged: {error!r:.80}") from error
        require(found["format"] in (2, 3), f"{folder} has another format. Run tools/migrate.py on it")
        changed = {flag: value for flag, value in found["args"].items() if value != settings(args).get(flag)}
        require(not changed, f"{folder} holds a run with {changed}")
        require(found["code"] == CODE or args.allow_edits, f"{folder} is from other code: see --allow-edits")
        if "score" in found:
            print(f"Finished already, so nothing was trained. Score {found['score']:g}. Results: {folder}")
            return found["score"]
        for name in parts.keys() & found["parts"]:
            state = found["parts"][name]
            if "param_groups" in state:  # an optimiser keeps its own options, and lets go of the file
                state = parts[name].state_dict() | {"state": copy.deepcopy(state["state"])}
            parts[name].load_state_dict(state)

        self.step, self.evaluations, self.recent = found["step"], found["evaluations"], np.empty(0)
        self.header |= dict(defaults=settings(Args()), id=found["id"], evaluations=self.evaluations)
        self.write("settings.json")
        (folder / f"script.{CODE}.py").write_text(SOURCE, "utf-8")
        if args.track:
            tracked = dict(id=found["id"], name=folder.name, config=settings(args), resume="allow")
            self.enter_context(import_module("wandb").init(**tracked, sync_tensorboard=True))
        self.writer = self.enter_context(SummaryWriter(folder, purge_step=self.step + 1))
        self.writer.add_text("hyperparameters", f"    {settings(args)}")
        print(f"{args.method} on {args.env}, {parts['agent'].device}. To continue, add --run-dir {folder}")
        bar = tqdm(total=args.total_timesteps, initial=self.step, unit_scale=True, smoothing=0.01, miniters=0)
        self.bar = self.enter_context(bar)

    def write(self, name: str, **content: Any) -> None:
        """All or nothing: a kill or a full disk leaves the file as it was."""
        norm = nn.utils.get_total_norm(self.parts["agent"].parameters())
        require(norm.isfinite(), "a weight is not finite", FloatingPointError)
        draft = self.folder / "draft.tmp"
        if ".pt" in name:
            torch.save(self.header | content, draft)
        else:
            draft.write_text(json.dumps(self.header | content))
        draft.replace(self.folder / name)

    def checkpoint(self, step: int) -> None:
        if time.time() - self.saved >= self.args.checkpoint_seconds:
            self.write("checkpoint.pt", step=step, parts={k: v.state_dict() for k, v in self.parts.items()})
            self.saved = time.time()

    def log(self, step: int, group: str, **scalars: Any) -> None:
        for name, value in scalars.items():
            require(abs(value) < np.inf, f"{name} is not finite at step {step}", FloatingPointError)
            self.writer.add_scalar(f"{group}/{name}", value, step)

    def log_episode(self, step: int, score: float, length: int) -> None:
        speed = self.bar.format_dict["rate"] or 0
        self.log(step, "charts", episodic_return=score, episodic_length=length, SPS=speed)
        self.recent = np.append(self.recent[-19:], score)
        self.bar.set_postfix(recent_return=self.recent.mean(), refresh=False)

    def log_evaluation(self, step: int, returns: dict) -> None:
        self.evaluations.append({"step": step, **returns})
        for name, each in returns.items():
            self.log(step, "eval", **{f"episodic_{name[:-1]}": np.mean(each)})
            tqdm.write(f"Evaluation at step {step}: mean of the {name} {np.mean(each):g}")

    def finish(self, step: int, returns: dict) -> float:
        """Write the model and the result, whose score is the mean of this last evaluation."""
        self.log_evaluation(step, returns)
        args, agent, score = self.args, self.parts["agent"], float(np.mean(returns["returns"]))
        versions = {package.name: package.version for package in metadata.distributions()}
        result = dict(method=args.method, env=args.env, seed=args.seed, steps=step, score=score)
        self.write("model.pt", weights=agent.cpu().state_dict(), evaluations=[])
        self.write("result.json", **result, device=str(agent.device), versions=versions)
        (self.folder / "checkpoint.pt").unlink(missing_ok=True)
        tqdm.write(f"Score {score:g} at step {step}. Results: {self.folder}")
        return score


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # Adam's moments for idle units decay to denormals, which are slow
    warnings.filterwarnings("ignore", "The value of the smallest subnormal")  # NumPy's remark on that
    torch.set_float32_matmul_precision("high")  # TF32 on a GPU, which convolutions use already
    torch.backends.cudnn.benchmark = True
    try:
        train(tyro.cli(Args, description=__doc__))
    except (RunError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
