# /// script
# requires-python = ">=3.10"
# dependencies = ["torch>=2.11", "gymnasium>=1.4", "ale-py>=0.11", "opencv-python-headless>=4.10",
#                 "tyro>=1.0", "tensorboard>=2.21", "tqdm>=4.66", "filelock>=3.32"]
# ///
"""rQdia + Data-Efficient Rainbow (DER) on Atari 100k.

Moving a frame by a few pixels changes nothing about the game, so it should change no Q-value. A TD loss
only ever corrects the action that was taken. rQdia adds a loss on all the others too: it runs the network
on a clean and on an augmented copy of each state, and penalises any difference between the two, for every
action. It needs no negative samples, no second encoder and no new parameters.

Lerman and Bi, "rQdia: Regularizing Q-Value Distributions With Image Augmentation", 2025. arXiv:2506.21367

    python rqdia_der_atari.py --env ms_pacman              # the paper's setting
    python rqdia_der_atari.py --env ms_pacman --aux none   # its base, DER

Shapes: N samples, C channels (stacked frames), H x W pixels, D features, A actions, Z atoms.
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
from functools import partial
from hashlib import sha256
from importlib import import_module, metadata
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

SCRIPT = "rqdia_der_atari"  # tells the tools what kind of agent this is, so a copy keeps it


@dataclass
class Args:
    """The defaults are the paper's. The same command again continues a run."""

    env: Annotated[str, tyro.conf.arg(aliases=["--env-id"])] = "ms_pacman"  # a game, or a Gymnasium id
    seed: int = 1  # of the weights, the sampling and the episodes
    exp_name: str = Path(__file__).stem  # a name for the experiment, part of the run folder's
    run_dir: Path | None = None  # the run folder; by default one under runs/, named after the settings
    allow_edits: bool = False  # continue a run although the code has changed since
    track: bool = False  # log to Weights & Biases too
    cuda: bool = True  # train on a GPU if there is one
    cudagraphs: bool = False  # on a GPU, replay acting and updates as CUDA graphs
    total_timesteps: int = 100_000  # the budget in agent steps (4 frames each on Atari)
    eval_frequency: int = 50_000  # agent steps between evaluations; there is always one at the end
    eval_episodes: int = 10  # whole games in an evaluation
    sticky_actions: bool = False  # Atari repeats the previous action in a quarter of the frames
    whole_frame: bool = False  # read all 84x84 pixels of Atari, and not the papers' top left 75x75

    aux: Literal["rqdia", "none"] = "rqdia"  # the auxiliary loss
    aux_coef: float = 1.0  # its weight
    augmentation: Literal["shift", "intensity", "shift-intensity"] = "shift"  # the authors ran shift
    rqdia_target: Literal["log-probs", "q"] = "log-probs"  # what to keep equal: Figure 5 or Equation 3

    buffer_size: int = 100_000  # frames that replay holds: one a step, and one more an episode
    learning_starts: int = 1_600  # the agent step of the first update
    batch_size: int = 32  # N: samples in an update
    n_step: int = 20  # n: rewards summed before the bootstrap
    gamma: float = 0.99  # the discount
    learning_rate: float = 1e-4  # Adam's
    max_grad_norm: float = 10.0  # gradients are clipped to this norm
    target_network_frequency: int = 2_000  # agent steps between copies to the target network
    priority_exponent: float = 0.5  # omega: a step is drawn in proportion to its TD loss to this power
    priority_beta: float = 0.4  # the importance weights' exponent at the first update; it rises to 1

    def __post_init__(self) -> None:
        check_flags(self, "total_timesteps eval_frequency eval_episodes n_step target_network_frequency", 1)
        check_flags(self, "batch_size buffer_size", 2)
        check_flags(self, "seed aux_coef learning_starts learning_rate max_grad_norm", 0)
        check_flags(self, "gamma priority_exponent priority_beta", 0, 1)

    @property
    def method(self) -> str:
        return "DER+rQdia" if self.aux == "rqdia" else "DER"


# ---- The paper's idea: rQdia. Each update adds rqdia_term on the TD loss's batch ----


def random_shift(images: Tensor, pad: int = 4) -> Tensor:
    """Move each image [N, C, H, W] by up to `pad` pixels along either axis, repeating its edge."""
    n, _, h, w = images.shape
    rows, columns = torch.randint(2 * pad + 1, (2, n), device=images.device)
    # A view of every image-sized window on the padded image: [N, C, 2 pad + 1, 2 pad + 1, H, W].
    windows = F.pad(images, [pad] * 4, mode="replicate").unfold(2, h, 1).unfold(3, w, 1)
    return windows[torch.arange(n, device=images.device), :, rows, columns]


def random_intensity(images: Tensor, scale: float = 0.05) -> Tensor:
    """Make each image [N, C, H, W] a little brighter or darker. Returns floats, on the same scale."""
    noise = torch.randn(len(images), 1, 1, 1, device=images.device)
    return images * (1 + scale * noise.clamp(-2, 2))


def augment(images: Tensor, augmentation: str) -> Tensor:
    images = random_shift(images) if "shift" in augmentation else images
    return random_intensity(images) if "intensity" in augmentation else images


def rqdia_loss(log_probs: Tensor, aug_log_probs: Tensor) -> Tensor:
    """How far the predictions [N, A, Z] for all actions move under augmentation. Both sides get a gradient."""
    return F.mse_loss(aug_log_probs, log_probs)


def rqdia_term(network: "QNetwork", obs: Tensor, log_probs: Tensor, args: Args) -> Tensor:
    """Run the network again, with the weights and the noise that gave `log_probs`, on an augmented `obs`."""
    aug_log_probs = network(augment(obs, args.augmentation))
    if args.rqdia_target == "q":  # Equation 3 compares expected returns, [N, A]
        return rqdia_loss(network.q_values(log_probs), network.q_values(aug_log_probs))
    return rqdia_loss(log_probs, aug_log_probs)


# ---- Rainbow ----

STACK = 4  # frames in an observation
ATOMS = 51


def project_distribution(next_probs: Tensor, returns: Tensor, discounts: Tensor, support: Tensor) -> Tensor:
    """The distribution [N, Z] of return + discount * z, moved back onto the atoms z (Bellemare et al. 2017)."""
    moved = (returns[:, None] + discounts[:, None] * support).clamp(support[0], support[-1])  # Tz, [N, Z]
    position = (moved - support[0]) / (support[-1] - support[0]) * (len(support) - 1)  # in atoms
    below = position.long().clamp(0, len(support) - 2)
    upper_share = position - below  # each Tz splits its mass between its two neighbours, by nearness
    projected = torch.zeros_like(next_probs).scatter_add(1, below, next_probs * (1 - upper_share))
    return projected.scatter_add(1, below + 1, next_probs * upper_share)


class Encoder(nn.Module):
    """Pixels in 0..255 [N, C, H, W] -> [N, D], from the top left `reach` x `reach` of them."""

    def __init__(self, channels: int, reach: int) -> None:
        super().__init__()
        self.reach, self.features = reach, 64 * (reach // 25) ** 2  # two strides of 5 leave 1 pixel in 25
        self.conv1, self.conv2 = nn.Conv2d(channels, 32, 5, stride=5), nn.Conv2d(32, 64, 5, stride=5)

    def forward(self, obs: Tensor) -> Tensor:
        x = F.pad(obs, [0, self.reach - obs.shape[3], 0, self.reach - obs.shape[2]])  # cuts, or adds black
        x = x.contiguous(memory_format=torch.channels_last) / 255  # the fastest layout
        return self.conv2(self.conv1(x).relu_()).relu_().flatten(1)


class NoisyLinear(nn.Module):
    """A linear layer with learnt, factorised noise on its weights (Fortunato et al. 2018); none in eval mode."""

    def __init__(self, inputs: int, outputs: int, sigma0: float = 0.1) -> None:
        super().__init__()
        self.mean = nn.Linear(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma0 / math.sqrt(inputs)))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma0 / math.sqrt(inputs)))
        self.noise_in = nn.Buffer(torch.zeros(inputs), persistent=False)
        self.noise_out = nn.Buffer(torch.zeros(outputs), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return self.mean(x)
        weight = torch.addcmul(self.mean.weight, self.weight_sigma, torch.outer(self.noise_out, self.noise_in))
        return F.linear(x, weight, self.mean.bias + self.bias_sigma * self.noise_out)


class QNetwork(nn.Module):
    """For each action, log-probabilities of the returns in `support`: [N, C, H, W] -> [N, A, Z]."""

    def __init__(self, encoder: Encoder, num_actions: int) -> None:
        super().__init__()
        self.encoder, d = encoder, encoder.features
        self.value = nn.Sequential(NoisyLinear(d, 256), nn.ReLU(), NoisyLinear(256, ATOMS))
        self.advantage = nn.Sequential(NoisyLinear(d, 256), nn.ReLU(), NoisyLinear(256, num_actions * ATOMS))
        self.support = nn.Buffer(torch.linspace(-10, 10, ATOMS), persistent=False)

    def forward(self, obs: Tensor) -> Tensor:
        features = self.encoder(obs)
        advantages = self.advantage(features).view(len(obs), -1, ATOMS)
        logits = self.value(features)[:, None] + advantages - advantages.mean(1, keepdim=True)  # dueling
        return logits.log_softmax(2)

    def q_values(self, log_probs: Tensor) -> Tensor:
        return log_probs.exp() @ self.support

    def redraw_noise(self) -> None:
        for noise in [*self.value.buffers(), *self.advantage.buffers()]:
            torch.copysign(noise.normal_().abs().sqrt(), noise, out=noise)  # f(x) = sign(x) sqrt|x|


class Replay(nn.Module):
    """Prioritised n-step replay (Schaul et al. 2016): a ring of slots, each a frame and the step taken from it.

    A slot of priority 0 is never drawn: an episode's last frame, or a step that still waits for its n rewards.
    So a run fills at most two slots a step.
    """

    def __init__(self, args: Args, obs_shape: Any) -> None:
        super().__init__()
        self.args, (channels, h, w) = args, obs_shape
        self.capacity = size = min(args.buffer_size, 2 * args.total_timesteps) + args.n_step + STACK
        self.frames = nn.Buffer(torch.zeros(size, channels // STACK, h, w, dtype=torch.uint8))
        self.ages = nn.Buffer(torch.zeros(size, dtype=torch.long))  # earlier frames of the same episode
        self.actions = nn.Buffer(torch.zeros(size, dtype=torch.long))
        self.returns = nn.Buffer(torch.zeros(size))  # of the next n steps, or fewer if the life or episode ends
        self.discounts = nn.Buffer(torch.zeros(size))  # of the bootstrap after those
        self.next_slots = nn.Buffer(torch.zeros(size, dtype=torch.long))  # to bootstrap from
        self.priorities = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.max_priority = nn.Buffer(torch.ones((), dtype=torch.float64))
        self.newest = nn.Buffer(torch.zeros(1, dtype=torch.long))  # `slot`, where a GPU can read it
        self.slot, self.waiting = -1, list[float]()  # the newest frame's; the rewards of the steps that wait

    def start_episode(self, obs: Tensor) -> None:
        self.release(keep=0, terminal=False)  # a time limit keeps the bootstrap
        self.add_frame(obs, age=0)

    def add(self, action: int, reward: float, next_obs: Tensor, terminal: bool) -> None:
        self.actions[self.slot].fill_(action)  # unlike an assignment, this does not wait for a GPU
        self.waiting.append(min(max(reward, -1.0), 1.0))  # learning sees clipped rewards
        self.add_frame(next_obs, age=self.ages[self.slot] + 1)
        self.release(keep=0 if terminal else self.args.n_step - 1, terminal=terminal)

    def add_frame(self, obs: Tensor, age: Tensor | int) -> None:
        self.slot = (self.slot + 1) % self.capacity
        self.frames[self.slot] = obs.chunk(STACK)[-1]
        self.ages[self.slot].fill_(age)
        self.newest.fill_(self.slot)
        self.priorities[(self.slot + STACK - 1) % self.capacity].fill_(0)  # its stack has just lost a frame

    def release(self, keep: int, terminal: bool) -> None:
        """Give all waiting steps but the last `keep` their returns, and the highest priority so far."""
        while (n := len(self.waiting)) > keep:
            slot = self.slot - n
            self.returns[slot].fill_(sum(self.args.gamma**k * reward for k, reward in enumerate(self.waiting)))
            self.discounts[slot].fill_(0 if terminal else self.args.gamma**n)
            self.next_slots[slot].fill_(self.slot)
            self.priorities[slot] = self.max_priority
            self.waiting.pop(0)

    def observations(self, slots: Tensor) -> Tensor:
        """The stack that ends at each slot, [N, C, H, W]. An episode's first frame stands in for earlier ones."""
        back = torch.arange(STACK - 1, -1, -1, device=slots.device).minimum(self.ages[slots, None])
        frames = self.frames.index_select(0, (slots[:, None] - back).flatten() % self.capacity)
        return frames.view(len(slots), -1, *frames.shape[2:])

    def sample(self, beta: Tensor) -> tuple[Tensor, Tensor]:
        """A slot from each of N equal parts of the total priority, and its importance weight."""
        n, cumulative = self.args.batch_size, self.priorities.cumsum(0)
        draws = (torch.arange(n, device=beta.device) + torch.rand(n, dtype=torch.float64, device=beta.device)) / n
        slots = torch.searchsorted(cumulative, draws.clamp(1e-15, 1) * cumulative[-1])
        weights = self.priorities[slots] ** -beta  # w = (size * P)^-beta, whose constants cancel below
        return slots, (weights / weights.max()).float()

    def set_priorities(self, slots: Tensor, td_losses: Tensor) -> None:
        priorities = td_losses.nan_to_num().double().clamp(min=1e-12) ** self.args.priority_exponent
        self.priorities[slots] = priorities
        self.max_priority.clamp_(min=priorities.max())

    def get_extra_state(self) -> tuple[int, list[float]]:
        return self.slot, self.waiting

    def set_extra_state(self, state: tuple[int, list[float]]) -> None:
        self.slot, self.waiting = state


# ---- Environment ----

AFFIXES = "^ale_py|^ale/|noframeskip|deterministic"  # that people write round a game's name


def benchmark_envs() -> list[str]:
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return [spec.kwargs["game"] for spec in gym.registry.values() if spec.namespace == "ALE"]


def make_env(args: Args, purpose: str) -> "Episodes":
    """Atari 100k's protocol: 4 frames a step, 1 to 30 no-ops, grey 84x84 frames, at most 108k frames a game."""
    if is_own(args.env):
        env = make_own_env(args.env, gym.spaces.Discrete)
    else:
        name, sticky = args.env.title().replace("_", ""), 0.25 if args.sticky_actions else 0.0
        options: Any = {"frameskip": 1, "repeat_action_probability": sticky, "max_num_frames_per_episode": 0}
        env = gym.make(f"ale_py:ALE/{name}-v5", obs_type="grayscale", **options)
        can_wait = env.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"
        env = gym.wrappers.TimeLimit(gym.wrappers.AtariPreprocessing(env, 30 if can_wait else 0), 27_000)
    border = 4 if args.whole_frame or is_own(args.env) else 0  # so that no shift pushes a pixel out of sight
    return Episodes(fit_frames(env, 84, border), STACK, args.seed, purpose)


def lives(env: Any) -> int:
    return env.unwrapped.ale.lives() if hasattr(env.unwrapped, "ale") else 0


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


class Agent(nn.Module):
    def __init__(self, args: Args, obs_shape: Any, num_actions: int, device: torch.device) -> None:
        super().__init__()
        self.args, self.device = args, device
        whole = args.whole_frame or is_own(args.env)
        encoder = Encoder(obs_shape[0], reach=100 if whole else 75)  # 100 holds any augmented frame
        self.online = QNetwork(encoder, num_actions)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.trained = [p for p in self.parameters() if p.requires_grad]
        adam = partial(torch.optim.Adam, fused=True, capturable=args.cudagraphs)
        self.optimizer = adam(self.trained, args.learning_rate, eps=1.5e-4)

    def q_values(self, obs: Tensor) -> Tensor:
        return self.online.q_values(self.online(obs))

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        """The greedy actions. In training, new noise at every step is all the exploration there is."""
        if self.training:
            self.online.redraw_noise()
        return self.q_values(obs).argmax(1)

    def update(self, replay: Replay, beta: Tensor) -> dict[str, Tensor]:
        args, (slots, weights) = self.args, replay.sample(beta)
        obs, next_obs = replay.observations(slots), replay.observations(replay.next_slots[slots])
        rows = torch.arange(len(slots), device=self.device)

        with torch.no_grad():  # double Q: the online network picks the next action, and the target values it
            self.target.redraw_noise()
            best = self.online.q_values(self.online(next_obs)).argmax(1)
            next_probs = self.target(next_obs)[rows, best].exp()
            returns, discounts = replay.returns[slots], replay.discounts[slots]
            targets = project_distribution(next_probs, returns, discounts, self.online.support)

        log_probs = self.online(obs)
        taken = log_probs[rows, replay.actions[slots]]  # [N, Z]
        td_losses = -(targets * taken).sum(1)  # cross-entropy
        loss = (weights * td_losses).mean()
        logs = {"td_loss": td_losses.mean(), "q_values": self.online.q_values(taken).mean()}

        if args.aux == "rqdia":  # the authors add it to each sample's loss, before the importance weights
            logs["aux_loss"] = rqdia_term(self.online, obs, log_probs, args)
            loss = loss + args.aux_coef * weights.mean() * logs["aux_loss"]

        self.optimizer.zero_grad()
        loss.backward()
        logs["grad_norm"] = nn.utils.clip_grad_norm_(self.trained, args.max_grad_norm)
        self.optimizer.step()
        replay.set_priorities(slots, td_losses.detach())
        return {name: value.detach() for name, value in logs.items()}


def evaluate(agent: Agent, args: Args, on_step: Callable[[Episodes], Any]) -> dict[str, list[float]]:
    """Raw scores of whole games. One action in a thousand is random, which gets a stuck game going again."""
    rng, returns = np.random.default_rng(args.seed), []
    with make_env(args, "evaluate") as env:
        for _ in range(args.eval_episodes):
            obs, done = env.reset()[0], False
            while not done:
                on_step(env)
                greedy = agent.act(torch.as_tensor(obs[None], device=agent.device))
                action = rng.integers(env.action_space.n) if rng.random() < 0.001 else greedy
                obs, _, terminated, truncated, _ = env.step(int(action))
                done = terminated or truncated
            returns.append(env.score)
    return {"returns": returns}


def train(args: Args) -> float:
    """Train, or continue the run with these settings, and return its score."""
    with Run(args) as run:
        env = run.enter_context(make_env(run.args, "train"))
        args, device, obs_shape = run.args, run.device, env.reset()[0].shape
        agent = Agent(args, obs_shape, int(env.action_space.n), device)
        replay = Replay(args, obs_shape).to(device)
        act, update = run.graphed(agent.act), run.graphed(partial(agent.update, replay))
        if (score := run.resume(dict(agent=agent, optimizer=agent.optimizer, replay=replay, env=env))) is not None:
            return score
        if args.total_timesteps < args.learning_starts:
            warnings.warn("the budget ends before --learning-starts, so nothing will be learnt", stacklevel=2)

        obs = torch.as_tensor(env.obs, device=device)
        for step in range(run.step + 1, args.total_timesteps + 1):
            if run.step % args.eval_frequency == 0:
                run.evaluate(agent)  # as it is after the step before

            if not env.actions:  # an episode's first step
                replay.start_episode(obs)
            action, lives_before = int(act(obs[None])), lives(env)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            obs = torch.as_tensor(next_obs, device=device)
            replay.add(action, reward, obs, terminal=terminated or lives(env) < lives_before)
            if terminated or truncated:
                run.log(step, "charts", episodic_return=env.score, episodic_length=len(env.actions))
                obs = torch.as_tensor(env.reset()[0], device=device)

            if step >= max(args.learning_starts, args.n_step):
                beta = np.interp(step, [args.learning_starts, args.total_timesteps], [args.priority_beta, 1]).item()
                losses = update(torch.full((), beta, device=device))
                if step % 100 == 0:
                    run.log(step, "losses", **losses)
            if step % args.target_network_frequency == 0:
                agent.target.load_state_dict(agent.online.state_dict())
            run.end_step(step)  # saves or stops if that is due, and seeds torch for the next step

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
