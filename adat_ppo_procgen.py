# /// script
# requires-python = ">=3.10,<3.13"
# dependencies = ["torch>=2.11", "gymnasium>=1.4", "tyro>=1.0", "tensorboard>=2.21", "tqdm>=4.66", "filelock>=3.32",
#     "procgen>=0.10.7; python_version < '3.11' and platform_machine in 'x86_64 AMD64'",
#     "procgen-mirror>=0.10.7; python_version >= '3.11' and platform_machine == 'x86_64' and sys_platform == 'linux'"]
# ///
"""ADAT + PPO on Procgen.

A reward says little about which pixels matter. The agent's own actions say more: two states in which it
did the same thing probably share whatever made it do so. ADAT (Action-Driven Auxiliary Task) encodes two
random translations of each state, and trains the encoder to tell, for every pair of states, whether the
action was the same. Backgrounds are no help with that, so the encoder learns to ignore them, and the
policy should carry over better to other levels.

Kim, Rho, Kim and Jung, "Action-driven contrastive representation for reinforcement learning",
PLoS ONE 17(3), 2022. https://doi.org/10.1371/journal.pone.0265456

    python adat_ppo_procgen.py --env bigfish                                # the paper's setting
    python adat_ppo_procgen.py --env bigfish --aux none --no-translate-rl   # its baseline, plain PPO

Shapes: N samples or environments, T steps, C channels, H x W pixels, D latent units, A actions.
"""

import copy
import io
import json
import math
import os
import re
import signal
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, suppress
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

SCRIPT = "adat_ppo_procgen"  # tells the tools what kind of agent this is, so a copy keeps it


@dataclass
class Args:
    """The defaults are the paper's. The same command again continues a run."""

    env: Annotated[str, tyro.conf.arg(aliases=["--env-id"])] = "bigfish"  # a game, or a Gymnasium id
    seed: int = 1  # of the weights, the sampling and the episodes
    exp_name: str = Path(__file__).stem  # a name for the experiment, part of the run folder's
    run_dir: Path | None = None  # the run folder; by default one under runs/, named after the settings
    allow_edits: bool = False  # continue a run although the code has changed since
    track: bool = False  # log to Weights & Biases too
    cuda: bool = True  # train on a GPU if there is one
    cudagraphs: bool = False  # on a GPU, replay acting and updates as CUDA graphs
    bf16: bool = False  # convolve in bfloat16, which is faster where the hardware has it
    total_timesteps: int = 40_000_000  # the budget in agent steps, rounded down to whole rollouts
    eval_frequency: int = 4_000_000  # agent steps between evaluations; there is always one at the end
    eval_episodes: int = 256  # episodes of an evaluation on the test levels, and as many on the training levels
    distribution_mode: Literal["easy", "hard"] = "easy"  # Procgen's difficulty
    num_levels: int = 200  # Procgen levels to train on; 0 for all
    action_repeat: int | None = None  # frames in an agent step; by default 2 in Procgen, and 1 elsewhere
    frame_stack: int = 2  # frames in an observation
    normalize_rewards: bool = False  # divide rewards by the SD of the return, in place of clipping them

    aux: Literal["adat", "none"] = "adat"  # the auxiliary loss
    aux_coef: float = 1.0  # its weight
    aux_batch_size: int = 32  # samples that it takes from each minibatch (all of a smaller one)
    key_tau: float = 0.001  # 1 - m: how far the key encoder moves towards the query encoder in an update
    translate_rl: bool = True  # PPO sees randomly translated frames too; otherwise centred ones
    latent_size: int = 50  # D: the encoder's last, linear layer; 0 leaves it out

    num_envs: int = 64  # games played side by side
    num_steps: int = 256  # agent steps of each game in a rollout
    num_minibatches: int = 8  # that a rollout is split into
    update_epochs: int = 3  # passes over each rollout
    learning_rate: float = 5e-4  # Adam's
    gamma: float = 0.99  # the discount
    gae_lambda: float = 0.95  # how far advantage estimates look ahead
    clip_coef: float = 0.2  # epsilon: the clip range of the probability ratio and of the value
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss, as in Procgen's own PPO; the paper's 0.01 seems a slip
    max_grad_norm: float = 0.5  # gradients are clipped to this norm

    def __post_init__(self) -> None:
        check_flags(self, "eval_frequency eval_episodes action_repeat frame_stack", 1)
        check_flags(self, "num_envs num_steps num_minibatches update_epochs", 1)
        check_flags(self, "aux_batch_size", 2)
        check_flags(self, "seed num_levels latent_size aux_coef ent_coef vf_coef", 0)
        check_flags(self, "learning_rate clip_coef max_grad_norm", 0)
        check_flags(self, "key_tau gamma gae_lambda", 0, 1)
        steps, parts = self.num_envs * self.num_steps, self.num_minibatches
        rollout = f"a rollout (--num-envs x --num-steps = {steps})"
        require(self.total_timesteps >= steps, f"--total-timesteps must cover at least {rollout}")
        require(steps % parts == 0 and steps > parts, f"--num-minibatches must divide {rollout} into 2 or more each")

    @property
    def method(self) -> str:
        return "PPO+ADAT" if self.aux == "adat" else "PPO+translate" if self.translate_rl else "PPO"


# ---- The paper's idea: ADAT. Each update adds adat_loss(*contrast(obs), actions) on part of its minibatch ----


def random_translate(images: Tensor, pad: int = 8, offsets: Tensor | None = None) -> Tensor:
    """Paste each image on a black canvas, at `offsets` [N, 2] or at random: -> [N, C, H + pad, W + pad]."""
    n, _, h, w = images.shape
    if offsets is None:
        offsets = torch.randint(pad + 1, (n, 2), device=images.device)
    # A view of every canvas-sized window on the padded image: [N, C, pad + 1, pad + 1, H + pad, W + pad].
    windows = F.pad(images, [pad] * 4).unfold(2, h + pad, 1).unfold(3, w + pad, 1)
    return windows[torch.arange(n, device=images.device), :, pad - offsets[:, 0], pad - offsets[:, 1]]


def adat_loss(queries: Tensor, keys: Tensor, actions: Tensor) -> Tensor:
    """Equation 4, as a mean: for each pair of a query and a key [N, D], was the action [N] the same?"""
    logits = queries @ keys.T  # [N, N]
    same_action = actions[:, None] == actions[None, :]
    return F.binary_cross_entropy_with_logits(logits, same_action.to(logits.dtype))


class Contrast(nn.Module):
    """Makes queries and keys, whose product is the bilinear similarity q'Wk of Equation 2."""

    def __init__(self, encoder: nn.Module, dim: int, augment: Callable = random_translate) -> None:
        super().__init__()
        self.augment = augment  # for an encoder of fixed input size, pass one that keeps the size
        self.query_encoder = encoder  # shared with the agent: this is how ADAT reaches the policy
        self.key_encoder = copy.deepcopy(encoder).requires_grad_(False)
        self.W = nn.Parameter(torch.randn(dim, dim) / dim)  # small, so that logits start near 0

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        queries = self.query_encoder(self.augment(obs)) @ self.W  # [N, D]
        keys = self.key_encoder(self.augment(obs))  # [N, D], of another view
        return queries, keys

    @torch.no_grad()
    def update_keys(self, tau: float) -> None:
        """Equation 1, with m = 1 - tau."""
        for key, query in zip(self.key_encoder.parameters(), self.query_encoder.parameters(), strict=True):
            key.lerp_(query, tau)


# ---- PPO ----


def compute_gae(
    rewards: Tensor, values: Tensor, dones: Tensor, last_value: Tensor, gamma: float, gae_lambda: float
) -> Tensor:
    """Advantages [T, N] (Schulman et al. 2016). `dones[t]` is true where step t ended its episode."""
    discounts = gamma * (1 - dones.to(values.dtype))
    next_values = torch.cat([values[1:], last_value[None]])
    advantages = rewards + discounts * next_values - values  # delta_t = r_t + gamma V(s_t+1) - V(s_t)
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += gae_lambda * discounts[t] * advantages[t + 1]  # A_t = delta_t + gamma lambda A_t+1
    return advantages


def policy_loss(log_ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """The clipped objective (Schulman et al. 2017): nothing is gained by moving a ratio beyond 1 +- clip."""
    ratios = log_ratios.exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages).mean()


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Half the squared error, clipped likewise: nothing is gained by moving a value by more than `clip`."""
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2).mean()


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.conv1(x.relu()).relu_()).add_(x)


class Encoder(nn.Module):
    """IMPALA's (Espeholt et al. 2018), down to a small latent: pixels in 0..255 [N, C, 72, 72] -> [N, D]."""

    def __init__(self, channels: int, latent_size: int, bf16: bool) -> None:
        super().__init__()
        self.convs, self.features, self.bf16 = nn.Sequential(), latent_size or 32 * 9 * 9, bf16
        for before, after in [(channels, 16), (16, 32), (32, 32)]:  # each halves the image: 72, 36, 18, 9
            self.convs.append(nn.Conv2d(before, after, 3, padding=1))
            self.convs.extend([nn.MaxPool2d(3, stride=2, padding=1), Residual(after), Residual(after)])
        self.linear = nn.Linear(32 * 9 * 9, latent_size) if latent_size else nn.Identity()

    def forward(self, obs: Tensor) -> Tensor:
        x = obs.contiguous(memory_format=torch.channels_last) / 255  # the fastest layout
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.bf16):
            x = self.convs(x).relu()
        return self.linear(x.flatten(1).float())


class Rollout:
    """One iteration's experience, each field [T, N, ...]. Frames are kept untranslated, beside their offsets."""

    def __init__(self, steps: int, envs: int, obs_shape: Any, device: torch.device) -> None:
        zeros = partial(torch.zeros, steps, envs, device=device)
        self.obs, self.offsets = zeros(*obs_shape, dtype=torch.uint8), zeros(2, dtype=torch.long)
        self.actions = zeros(dtype=torch.long)
        self.log_probs, self.values, self.rewards, self.dones, self.advantages = (zeros() for _ in range(5))

    def locate(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        return samples // self.obs.shape[1], samples % self.obs.shape[1]  # the step and the environment


class RewardScaler(nn.Module):
    """Divides rewards [N] by the SD, over all steps so far, of the discounted return (Cobbe et al. 2020)."""

    def __init__(self, envs: int, gamma: float) -> None:
        super().__init__()
        self.gamma, self.returns = gamma, nn.Buffer(torch.zeros(envs, dtype=torch.float64))
        self.sums = nn.Buffer(torch.tensor([1e-4, 0, 1e-4], dtype=torch.float64))  # of 1, return, return^2

    def forward(self, rewards: Tensor, dones: Tensor) -> Tensor:
        returns = self.gamma * self.returns + rewards
        self.returns.copy_(returns * (1 - dones))
        self.sums.add_(torch.stack([torch.ones_like(returns), returns, returns**2]).sum(1))
        _, mean, square = self.sums / self.sums[0]
        return (rewards / (square - mean**2 + 1e-8).sqrt()).clamp(-10, 10)


# ---- Environment ----

AFFIXES = "^procgen"  # that people write round a game's name


def benchmark_envs() -> list[str]:
    games = "bigfish bossfight caveflyer chaser climber coinrun dodgeball fruitbot heist jumper leaper maze"
    return f"{games} miner ninja plunder starpilot".split()


class Procgen(gym.Env):
    """One game. Procgen takes a seed only when it is made, so each episode makes it anew."""

    observation_space, action_space = gym.spaces.Box(0, 255, (3, 64, 64), np.uint8), gym.spaces.Discrete(15)

    def __init__(self, game: str, **options: Any) -> None:
        try:
            with redirect_stderr(io.StringIO()):  # the old gym prints a notice that it is unmaintained
                self.make = partial(import_module("procgen").ProcgenGym3Env, 1, game, num_threads=0, **options)
            self.game = self.make()
        except (ImportError, OSError) as error:
            advice = "x86-64, Python 3.10 to 3.12, libgl1 and libglib2.0-0; `uv run` on this file installs it"
            raise RunError(f"{error}. Procgen (pip install procgen-mirror) needs {advice}") from error

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        self.close()
        self.game = self.make(rand_seed=seed)
        return self.game.observe()[1]["rgb"][0].transpose(2, 0, 1), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.game.act(np.array([action]))
        rewards, seen, ended = self.game.observe()  # Procgen does not tell a time-out from a terminal
        return seen["rgb"][0].transpose(2, 0, 1), float(rewards[0]), bool(ended[0]), False, {}

    def close(self) -> None:
        self.game.close()  # left to the garbage collector, this can deadlock with the making of another game


def make_env(args: Args, purpose: str) -> "Episodes":
    """Training has the first --num-levels levels, and an evaluation on the test levels the next 100,000."""
    if is_own(args.env):
        env = fit_frames(make_own_env(args.env, gym.spaces.Discrete, args.action_repeat or 1), 64, border=0)
    else:
        start, count = (0, args.num_levels) if "train" in purpose else (args.num_levels, 100_000)
        env = Procgen(args.env, distribution_mode=args.distribution_mode, start_level=start, num_levels=count)
        env = gym.wrappers.RepeatAction(env, args.action_repeat or 2)
    return Episodes(env, args.frame_stack, args.seed, purpose)


def observe(envs: list["Episodes"], device: torch.device) -> Tensor:
    return torch.as_tensor(np.stack([env.obs for env in envs]), device=device)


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

CPU_CHUNK = 64  # samples whose activations a CPU holds at once; a whole minibatch's would take gigabytes


def adat_diagnostics(queries: Tensor, keys: Tensor, actions: Tensor) -> dict[str, Tensor]:
    """ADAT's loss over pairs of different samples, and the least that it could be without looking at them."""
    same_action, n = (actions[:, None] == actions[None, :]).float(), len(actions)
    losses = F.binary_cross_entropy_with_logits(queries @ keys.T, same_action, reduction="none")
    rate = (same_action.sum() - n) / (n * n - n)
    return {
        "adat_off_diagonal": (losses.sum() - losses.diagonal().sum()) / (n * n - n),
        "adat_base_rate_entropy": torch.special.entr(rate) + torch.special.entr(1 - rate),
    }


def require_bf16(args: Args, device: torch.device) -> None:
    cpu = device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
    native = not args.bf16 or cpu or (device.type == "cuda" and torch.cuda.is_bf16_supported(False))
    require(native, f"this {device.type} has no bfloat16 instructions, so --bf16 would be slower. Leave it out")


class Agent(nn.Module):
    def __init__(self, args: Args, obs_shape: Any, num_actions: int, device: torch.device) -> None:
        super().__init__()
        self.args, self.device = args, device
        self.encoder = Encoder(obs_shape[0], args.latent_size, args.bf16)
        self.hidden = nn.Linear(self.encoder.features, 256)
        self.policy, self.critic = nn.Linear(256, num_actions), nn.Linear(256, 1)
        for layer, gain in [(self.policy, 0.01), (self.critic, 1.0)]:  # the first policy is nearly uniform
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)
        if args.aux == "adat":
            self.contrast = Contrast(self.encoder, self.encoder.features)
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.trained = [p for p in self.parameters() if p.requires_grad]
        adam = partial(torch.optim.Adam, fused=True, capturable=args.cudagraphs)
        self.optimizer = adam(self.trained, args.learning_rate, eps=1.5e-5)

    def forward(self, obs: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities [N, A] and values [N] of frames placed at `offsets`."""
        hidden = self.hidden(self.encoder(random_translate(obs, offsets=offsets))).relu()
        return self.policy(hidden).log_softmax(1), self.critic(hidden).squeeze(1)

    def offsets(self, n: int) -> Tensor:
        if self.training and self.args.translate_rl:
            return torch.randint(9, (n, 2), device=self.device)
        return torch.full((n, 2), 4, device=self.device)  # centred

    @torch.no_grad()
    def value(self, obs: Tensor) -> Tensor:
        return self(obs, self.offsets(len(obs)))[1]

    @torch.no_grad()
    def act(self, obs: Tensor, rng: torch.Generator | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Sampled actions, their log-probabilities, the values, and the offsets that gave them."""
        log_probs, values = self(obs, offsets := self.offsets(len(obs)))
        gumbel = -torch.empty_like(log_probs).exponential_(generator=rng).log()
        actions = (log_probs + gumbel).argmax(1)  # the Gumbel-max trick: a draw from the policy
        return actions, log_probs.gather(1, actions[:, None]).squeeze(1), values, offsets

    def update(self, rollout: Rollout, samples: Tensor) -> dict[str, Tensor]:
        """One gradient step on a minibatch. `samples` number the rollout's steps, and come in random order."""
        args, logs = self.args, dict[str, Tensor]()
        advantages = rollout.advantages.flatten()[samples]
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

        self.optimizer.zero_grad()
        size = CPU_CHUNK if samples.is_cpu else len(samples)
        for start in range(0, len(samples), size):  # gradient accumulation
            chunk = samples[start : start + size]
            terms = self.ppo_terms(rollout, chunk, advantages[start : start + size])
            terms = {name: len(chunk) / len(samples) * value for name, value in terms.items()}
            loss = terms["policy_loss"] + args.vf_coef * terms["value_loss"] - args.ent_coef * terms["entropy"]
            if args.aux == "adat" and start == 0:  # once a minibatch
                at = rollout.locate(samples[: args.aux_batch_size])
                queries, keys = self.contrast(rollout.obs[at])
                terms["aux_loss"] = adat_loss(queries, keys, rollout.actions[at])
                terms |= adat_diagnostics(queries, keys, rollout.actions[at])
                loss = loss + args.aux_coef * terms["aux_loss"]
            loss.backward()
            logs |= {name: logs.get(name, 0) + value.detach() for name, value in terms.items()}

        logs["grad_norm"] = nn.utils.clip_grad_norm_(self.trained, args.max_grad_norm)
        self.optimizer.step()
        if args.aux == "adat":
            self.contrast.update_keys(args.key_tau)
        return logs

    def ppo_terms(self, rollout: Rollout, samples: Tensor, advantages: Tensor) -> dict[str, Tensor]:
        at = rollout.locate(samples)
        log_probs, values = self(rollout.obs[at], rollout.offsets[at])  # as seen when acting: ratios start at 1
        log_ratios = log_probs.gather(1, rollout.actions[at][:, None]).squeeze(1) - rollout.log_probs[at]
        returns = rollout.values[at] + rollout.advantages[at]
        return {
            "policy_loss": policy_loss(log_ratios, advantages, self.args.clip_coef),
            "value_loss": value_loss(values, rollout.values[at], returns, self.args.clip_coef),
            "entropy": -(log_probs.exp() * log_probs).sum(1).mean(),
            "approx_kl": (log_ratios.expm1() - log_ratios).mean(),
            "clipfrac": (log_ratios.expm1().abs() > self.args.clip_coef).float().mean(),
        }


def evaluate(agent: Agent, args: Args, on_step: Callable[[Episodes], Any]) -> dict[str, list[float]]:
    """Each episode has a game of its own and is played to its end, so short episodes are not favoured."""
    rng = torch.Generator(agent.device).manual_seed(args.seed)

    def play(levels: str, seeds: np.ndarray) -> list[float]:
        with ExitStack() as stack:
            playing = envs = [stack.enter_context(make_env(args, levels)) for _ in seeds]
            for env, seed in zip(envs, seeds, strict=True):
                env.reset(seed=seed)
            while playing:
                on_step(playing[0])
                actions = agent.act(observe(playing, agent.device), rng)[0].tolist()
                steps = {env: env.step(action) for env, action in zip(playing, actions, strict=True)}
                playing = [env for env, (_, _, ended, cut, _) in steps.items() if not (ended or cut)]
        return [env.score for env in envs]

    def returns(levels: str) -> list[float]:
        source = np.random.default_rng([args.seed, *f"evaluate {levels}".encode()])
        seeds = source.integers(2**31, size=args.eval_episodes)
        return [score for start in range(0, len(seeds), 64) for score in play(levels, seeds[start : start + 64])]

    return {"returns": returns("test")} | ({} if is_own(args.env) else {"train_returns": returns("train")})


def train(args: Args) -> float:
    """Train, or continue the run with these settings, and return its score on the test levels."""
    with Run(args) as run:
        args, device = run.args, run.device
        require_bf16(args, device)
        envs = [run.enter_context(make_env(args, f"train {n}")) for n in range(args.num_envs)]
        (obs_shape,) = {env.reset()[0].shape for env in envs}
        agent = Agent(args, obs_shape, int(envs[0].action_space.n), device)
        rollout = Rollout(args.num_steps, args.num_envs, obs_shape, device)
        scaler = RewardScaler(args.num_envs, args.gamma)
        act, update = run.graphed(agent.act), run.graphed(partial(agent.update, rollout))
        parts = dict(agent=agent, optimizer=agent.optimizer, scaler=scaler)
        if (score := run.resume(parts | {f"env {n}": env for n, env in enumerate(envs)})) is not None:
            return score

        size = args.num_envs * args.num_steps
        for step in range(run.step + size, args.total_timesteps + 1, size):
            if run.step % args.eval_frequency < size:
                run.evaluate(agent)

            for t in range(args.num_steps):
                rollout.obs[t] = observe(envs, device)
                rollout.actions[t], rollout.log_probs[t], rollout.values[t], rollout.offsets[t] = act(rollout.obs[t])
                rewards, dones, final_values = torch.zeros(3, args.num_envs)
                for n, (env, action) in enumerate(zip(envs, rollout.actions[t].tolist(), strict=True)):
                    _, rewards[n], terminated, truncated, _ = env.step(action)
                    if truncated and not terminated:  # a time limit keeps the bootstrap
                        final_values[n] = agent.value(observe([env], device)).item()
                    if terminated or truncated:
                        now = run.step + t * args.num_envs + n + 1
                        run.log(now, "charts", episodic_return=env.score, episodic_length=len(env.actions))
                        dones[n] = 1
                        env.reset()
                rewards = scaler(rewards, dones) if args.normalize_rewards else rewards.clamp(-1, 1)
                rollout.rewards[t], rollout.dones[t] = rewards + args.gamma * final_values, dones
                if run.stop:  # an iteration takes minutes on a CPU, so a resumed run does it again
                    raise run.stop
            last_value = agent.value(observe(envs, device))
            experience = rollout.rewards, rollout.values, rollout.dones
            rollout.advantages[:] = compute_gae(*experience, last_value, args.gamma, args.gae_lambda)

            logs = []
            for _ in range(args.update_epochs):
                for samples in torch.randperm(size, device=device).chunk(args.num_minibatches):
                    logs.append(update(samples))
                    if run.stop:
                        raise run.stop
            run.log(step, "losses", **{name: sum(log[name] for log in logs) / len(logs) for name in logs[0]})
            run.end_step(step, save=True)  # also seeds torch for the next iteration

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
