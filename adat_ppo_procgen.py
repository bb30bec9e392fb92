"""ADAT + PPO on Procgen.

A reward says little about which pixels matter. The agent's own actions say more: two states in which it
did the same thing probably share whatever made it do so. ADAT (Action-Driven Auxiliary Task) encodes two
random translations of each state, and trains the encoder to tell, for every pair of states, whether the
action was the same. Backgrounds are no help with that, so the encoder learns to ignore them, and the
policy should carry over better to levels that it has never seen.

Kim, Rho, Kim and Jung, "Action-driven contrastive representation for reinforcement learning",
PLoS ONE 17(3), 2022. https://doi.org/10.1371/journal.pone.0265456

    python adat_ppo_procgen.py --env bigfish                                # the paper's setting
    python adat_ppo_procgen.py --env bigfish --aux none --no-translate-rl   # its baseline, plain PPO
    python adat_ppo_procgen.py --env plunder --seed 2 --total-timesteps 1000000

Shapes: N samples or environments, T steps, C channels, H x W pixels, D latent units, A actions.
"""

import copy
import difflib
import hashlib
import io
import json
import math
import os
import platform
import re
import signal
import sys
import textwrap
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal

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

SCRIPT = "adat_ppo_procgen"


@dataclass
class Args:
    """Train ADAT + PPO on a Procgen game. The defaults are the paper's; the same command again continues a run."""

    env: Annotated[str, tyro.conf.arg(aliases=["--env-id"])] = "bigfish"
    """one of Procgen's 16 games"""
    seed: int = 1
    """seeds the weights, the sampling and the order of levels"""
    exp_name: str = SCRIPT
    """a name for the experiment, part of the run folder's"""
    run_dir: Path | None = None
    """the run folder; by default one under runs/, named after the settings"""
    cuda: bool = True
    """train on a GPU if there is one"""
    cudagraphs: bool = False
    """on a GPU, replay acting and updates as CUDA graphs"""
    total_timesteps: int = 40_000_000
    """the budget in agent steps (2 frames each), rounded down to whole rollouts"""
    eval_frequency: int = 4_000_000
    """agent steps between evaluations; there is always one at the end"""
    eval_episodes: int = 256
    """episodes of an evaluation on the training levels, and as many on the test levels"""

    aux: Literal["adat", "none"] = "adat"
    """the auxiliary loss"""
    aux_coef: float = 1.0
    """weight of the auxiliary loss"""
    aux_batch_size: int = 32
    """N: samples that ADAT takes from each minibatch (all of a smaller one)"""
    key_tau: float = 0.001
    """tau = 1 - m: how far the key encoder moves towards the query encoder at each update"""
    translate_rl: bool = True
    """PPO sees randomly translated frames too; otherwise centred ones"""

    num_envs: int = 64
    """games played side by side"""
    num_steps: int = 256
    """agent steps of each game in a rollout"""
    num_minibatches: int = 8
    """minibatches that a rollout is split into"""
    update_epochs: int = 3
    """passes over each rollout"""
    learning_rate: float = 5e-4
    """Adam's learning rate"""
    gamma: float = 0.99
    """gamma: the discount"""
    gae_lambda: float = 0.95
    """lambda: how far advantage estimates look ahead"""
    clip_coef: float = 0.2
    """epsilon: the clip range of the probability ratio and of the value"""
    ent_coef: float = 0.01
    """weight of the entropy bonus"""
    vf_coef: float = 0.01
    """weight of the value loss, as the paper prints it; Procgen's own PPO has 0.5"""
    max_grad_norm: float = 0.5
    """gradients are clipped to this norm"""

    def __post_init__(self) -> None:
        require_range(self, "seed", 0, 2**32 - 1)
        require_range(self, "total_timesteps eval_frequency eval_episodes", 1)
        require_range(self, "num_envs num_steps num_minibatches update_epochs", 1)
        require_range(self, "aux_batch_size", 2)
        require_range(self, "aux_coef ent_coef vf_coef", 0)
        require_range(self, "learning_rate clip_coef max_grad_norm", 1e-12)
        require_range(self, "key_tau gamma gae_lambda", 0, 1)
        steps, parts = self.num_envs * self.num_steps, self.num_minibatches
        rollout = f"a rollout (--num-envs x --num-steps = {steps})"
        require(self.total_timesteps >= steps, f"--total-timesteps must cover at least {rollout}")
        require(steps % parts == 0 and steps > parts, f"--num-minibatches must divide {rollout} into 2 or more each")

    @property
    def method(self) -> str:
        return "PPO+ADAT" if self.aux == "adat" else "PPO+translate" if self.translate_rl else "PPO"


# ---- The paper's idea: ADAT ----


def random_translate(images: Tensor, pad: int = 8, offsets: Tensor | None = None) -> Tensor:
    """Paste each image on a black canvas: [N, C, H, W] -> [N, C, H + pad, W + pad].

    `offsets` [N, 2] are the rows and columns of the top left corners, by default uniform in 0..pad.
    """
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

    def __init__(self, encoder: nn.Module, dim: int) -> None:
        super().__init__()
        self.query_encoder = encoder  # shared with the agent: this is how ADAT reaches the policy
        self.key_encoder = copy.deepcopy(encoder).requires_grad_(False)
        self.W = nn.Parameter(torch.randn(dim, dim) / dim)  # small, so that logits start near 0

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        queries = self.query_encoder(random_translate(obs)) @ self.W  # [N, D]
        keys = self.key_encoder(random_translate(obs))  # [N, D], of another translation
        return queries, keys

    @torch.no_grad()
    def update_keys(self, tau: float) -> None:
        """Equation 1, with m = 1 - tau."""
        for key, query in zip(self.key_encoder.parameters(), self.query_encoder.parameters(), strict=True):
            key.lerp_(query, tau)


@torch.no_grad()
def adat_diagnostics(queries: Tensor, keys: Tensor, actions: Tensor) -> dict[str, Tensor]:
    """The loss over pairs of different samples, and the least that it could be without looking at them."""
    same_action = (actions[:, None] == actions[None, :]).to(queries.dtype)
    losses = F.binary_cross_entropy_with_logits(queries @ keys.T, same_action, reduction="none")
    n = len(actions)
    rate = (same_action.sum() - n) / (n * n - n)
    return {
        "adat_off_diagonal": (losses.sum() - losses.diagonal().sum()) / (n * n - n),
        "adat_base_rate_entropy": -torch.xlogy(rate, rate) - torch.xlogy(1 - rate, 1 - rate),
    }


@torch.no_grad()
def saliency_map(value_fn: Callable[[Tensor], Tensor], obs: Tensor, patch: int = 5) -> Tensor:
    """Equation 5: half the squared change in value when a patch at each pixel is black. [C, H, W] -> [H, W]."""
    _, h, w = obs.shape
    pixels = torch.arange(max(h, w), device=obs.device)
    corners = pixels[:, None] - patch // 2
    covers = (corners <= pixels) & (pixels < corners + patch)  # [centre, pixel], along either axis
    values = []
    for row in range(h):
        masks = covers[row, :h, None] & covers[:w, None, None, :w]  # [W, 1, H, W], one for each column
        values.append(value_fn(obs * ~masks))
    return 0.5 * (torch.stack(values) - value_fn(obs[None])) ** 2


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


# ---- Networks ----

OBS_SHAPE = (6, 64, 64)  # two RGB frames, the older first
NUM_ACTIONS = 15
PAD = 8
LATENT = 50


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.conv1(x.relu()).relu_()).add_(x)


class Encoder(nn.Module):
    """IMPALA's (Espeholt et al. 2018), down to a small latent: uint8 [N, 6, 72, 72] -> [N, D]."""

    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.Sequential()
        for before, after in [(OBS_SHAPE[0], 16), (16, 32), (32, 32)]:  # each halves the image: 72, 36, 18, 9
            self.convs.append(nn.Conv2d(before, after, 3, padding=1))
            self.convs.extend([nn.MaxPool2d(3, stride=2, padding=1), Residual(after), Residual(after)])
        self.linear = nn.Linear(32 * 9 * 9, LATENT)

    def forward(self, obs: Tensor) -> Tensor:
        x = obs.to(torch.float32, copy=True, memory_format=torch.channels_last).div_(255)  # the fastest layout
        return self.linear(self.convs(x).relu().flatten(1))


# ---- Rollout and environment ----


class Rollout:
    """One iteration's experience, each field [T, N, ...]. Frames are kept untranslated, beside their offsets."""

    def __init__(self, steps: int, envs: int, device: torch.device) -> None:
        zeros = partial(allocate, device, "--num-envs or --num-steps", steps, envs)
        self.obs = zeros(*OBS_SHAPE, dtype=torch.uint8)
        self.offsets = zeros(2, dtype=torch.long)
        self.actions = zeros(dtype=torch.long)
        self.log_probs, self.values, self.rewards, self.dones, self.advantages = (zeros() for _ in range(5))


GAMES = (
    "bigfish bossfight caveflyer chaser climber coinrun dodgeball fruitbot "
    "heist jumper leaper maze miner ninja plunder starpilot"
).split()
LEVELS = {"train": {"start_level": 0, "num_levels": 200}, "test": {"start_level": 200, "num_levels": 100_000}}
ACTION_REPEAT = 2


def find_env(name: str) -> str:
    return match_name(re.sub(r"(?i)^(procgen[-:/])+|-v\d$", "", name.strip()), GAMES)


class Env:
    """One game with action repeat and a frame stack. A batch of Procgen's would repeat into the next episode."""

    def __init__(self, game: str, levels: str, seed: int, **options: str) -> None:
        try:
            with redirect_stderr(io.StringIO()):  # gym prints a notice that it is unmaintained
                from procgen import ProcgenGym3Env
            self.game = ProcgenGym3Env(
                1, game, distribution_mode="easy", rand_seed=seed, num_threads=0, **LEVELS[levels], **options
            )
        except ImportError as error:
            sys.exit(
                f"error: {error}. Procgen needs x86-64. On Python 3.11 or 3.12 (Linux), run: pip install "
                "procgen-mirror; on 3.10: pip install procgen. On a later Python, use one of those instead."
            )
        except OSError as error:
            sys.exit(f"error: Procgen cannot load ({error}). On Debian or Ubuntu: apt install libgl1 libglib2.0-0")
        frame = self.game.observe()[1]["rgb"][0].transpose(2, 0, 1)
        self.obs = np.concatenate([frame, frame])
        self.score, self.length = 0.0, 0

    def step(self, action: int) -> tuple[float, tuple[float, int] | None]:
        """Returns the raw reward and, if the episode ended, its score and length. `obs` is then the next one's."""
        reward = 0.0
        for _ in range(ACTION_REPEAT):
            self.game.act(np.array([action]))
            (frame_reward,), seen, (ended,) = self.game.observe()
            reward += float(frame_reward)
            if ended:
                break
        frame = seen["rgb"][0].transpose(2, 0, 1)
        self.obs = np.concatenate([frame if ended else self.obs[3:], frame])
        episode = (self.score + reward, self.length + 1)
        self.score, self.length = (0.0, 0) if ended else episode
        return reward, episode if ended else None

    def state_dict(self) -> dict[str, Any]:
        return {"game": self.game.get_state(), "obs": torch.tensor(self.obs), "episode": (self.score, self.length)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.game.set_state(state["game"])
        self.obs = state["obs"].numpy()
        self.score, self.length = state["episode"]


def observe(envs: list[Env], device: torch.device) -> Tensor:
    return torch.from_numpy(np.stack([env.obs for env in envs])).to(device)


# ---- Agent and training ----

CPU_CHUNK = 64  # samples whose activations a CPU holds at once; a whole minibatch's would take gigabytes


class Agent(nn.Module):
    def __init__(self, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args, self.device = args, device
        self.encoder = Encoder().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.hidden = nn.Linear(LATENT, 256)
        self.policy = nn.Linear(256, NUM_ACTIONS)
        self.critic = nn.Linear(256, 1)
        for layer, gain in [(self.policy, 0.01), (self.critic, 1.0)]:  # the first policy is nearly uniform
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)
        self.contrast = Contrast(self.encoder, LATENT) if args.aux == "adat" else None
        self.to(device)
        self.trained = [p for p in self.parameters() if p.requires_grad]
        self.optimizer = torch.optim.Adam(self.trained, args.learning_rate, eps=1.5e-5, fused=True)

    def forward(self, obs: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities [N, A] and values [N] of frames placed at `offsets`."""
        hidden = self.hidden(self.encoder(random_translate(obs, PAD, offsets))).relu()
        return self.policy(hidden).log_softmax(1), self.critic(hidden).squeeze(1)

    def offsets(self, n: int, translate: bool) -> Tensor:
        if translate:
            return torch.randint(PAD + 1, (n, 2), device=self.device)
        return torch.full((n, 2), PAD // 2, device=self.device)

    @torch.no_grad()
    def act(self, obs: Tensor, eval_rng: torch.Generator | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Sample actions; also return their log-probabilities, the values and the offsets that gave them."""
        offsets = self.offsets(len(obs), translate=self.args.translate_rl and eval_rng is None)
        log_probs, values = self(obs, offsets)
        gumbel = -torch.empty_like(log_probs).exponential_(generator=eval_rng).log()
        actions = (log_probs + gumbel).argmax(1)  # the Gumbel-max trick: a draw from the policy
        return actions, log_probs.gather(1, actions[:, None]).squeeze(1), values, offsets

    def update(self, rollout: Rollout, samples: Tensor) -> dict[str, Tensor]:
        """One gradient step on a minibatch. `samples` number the rollout's steps, and come in random order."""
        args, batch_size = self.args, len(samples)
        t, n = samples // args.num_envs, samples % args.num_envs
        advantages = rollout.advantages[t, n]
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        self.optimizer.zero_grad()

        logs: dict[str, Tensor] = {}
        chunk = CPU_CHUNK if self.device.type == "cpu" else batch_size
        for part in torch.arange(batch_size, device=self.device).split(chunk):
            losses = self.ppo_losses(rollout, (t[part], n[part]), advantages[part])
            loss = losses["policy_loss"] + args.vf_coef * losses["value_loss"] - args.ent_coef * losses["entropy"]
            share = len(part) / batch_size
            (share * loss).backward()  # gradients add up over the chunks, and with ADAT's below
            logs = {name: logs.get(name, 0) + share * value.detach() for name, value in losses.items()}

        if self.contrast is not None:
            first = t[: args.aux_batch_size], n[: args.aux_batch_size]
            queries, keys = self.contrast(rollout.obs[first])
            loss = adat_loss(queries, keys, rollout.actions[first])
            (args.aux_coef * loss).backward()
            logs |= {"aux_loss": loss.detach()} | adat_diagnostics(queries, keys, rollout.actions[first])

        logs["grad_norm"] = nn.utils.clip_grad_norm_(self.trained, args.max_grad_norm)
        self.optimizer.step()
        if self.contrast is not None:
            self.contrast.update_keys(args.key_tau)
        return logs

    def ppo_losses(self, rollout: Rollout, at: tuple[Tensor, Tensor], advantages: Tensor) -> dict[str, Tensor]:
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


def evaluate(agent: Agent, args: Args) -> dict[str, list[float]]:
    """Each episode has a game of its own and is played to its end, so short episodes are not favoured."""
    rng = torch.Generator(agent.device).manual_seed(args.seed)
    results = {}
    for key, levels in [("returns", "test"), ("train_returns", "train")]:
        seeds = make_seeds(args.seed, f"evaluate {levels}", args.eval_episodes)
        returns = [0.0] * len(seeds)
        for start in range(0, len(seeds), 64):
            playing = {i: Env(args.env, levels, seed) for i, seed in enumerate(seeds[start : start + 64], start)}
            while playing:
                actions = agent.act(observe(list(playing.values()), agent.device), rng)[0]
                for i, action in zip(list(playing), actions.tolist(), strict=True):
                    reward, episode = playing[i].step(action)
                    returns[i] += reward
                    if episode:
                        del playing[i]
        results[key] = returns
    return results


def collect(rollout: Rollout, envs: list[Env], act: Callable, args: Args, run: "Run") -> None:
    """Fill the rollout by playing the current policy."""
    device = rollout.obs.device
    for t in range(args.num_steps):
        rollout.obs[t] = observe(envs, device)
        rollout.actions[t], rollout.log_probs[t], rollout.values[t], rollout.offsets[t] = act(rollout.obs[t])
        rewards, episodes = zip(*map(Env.step, envs, rollout.actions[t].tolist()), strict=True)
        rollout.rewards[t] = torch.tensor(rewards).clamp(-1, 1)
        rollout.dones[t] = torch.tensor([episode is not None for episode in episodes])
        for step, episode in enumerate(episodes, run.step + t * len(envs) + 1):
            if episode:
                run.log_episode(step, *episode)
        run.bar.update(len(envs) / (1 + 3 * args.update_epochs))  # an epoch costs about three rollouts
    last_value = act(observe(envs, device))[2]
    advantages = compute_gae(rollout.rewards, rollout.values, rollout.dones, last_value, args.gamma, args.gae_lambda)
    rollout.advantages.copy_(advantages)


def train(args: Args) -> float:
    """Train, or continue the run with these settings, and return its score on the test levels."""
    args = replace(args, env=find_env(args.env))
    device = set_up(args)
    rollout = Rollout(args.num_steps, args.num_envs, device)
    envs = [Env(args.env, "train", seed) for seed in make_seeds(args.seed, "train", args.num_envs)]
    agent = Agent(args, device)
    act = graphed(args, device, agent.act)
    update = graphed(args, device, partial(agent.update, rollout), agent.optimizer)
    rollout_size = args.num_envs * args.num_steps

    parts = {"agent": agent, "optimizer": agent.optimizer} | {f"env {i}": env for i, env in enumerate(envs)}
    with open_run(args, device, parts) as run:
        for _ in run.steps(partial(evaluate, agent, args), stride=rollout_size, log_every=1):
            with run.interruptible(copy.deepcopy(run.state())):  # an iteration takes minutes on a CPU
                collect(rollout, envs, act, args, run)
                logs = []
                for _ in range(args.update_epochs):
                    for samples in torch.randperm(rollout_size, device=device).chunk(args.num_minibatches):
                        logs.append(copy.deepcopy(update(samples)))  # a graph overwrites its outputs
                        run.bar.update(3 * len(samples) / (1 + 3 * args.update_epochs))
                run.losses = {name: torch.stack([log[name] for log in logs]).mean() for name in logs[0]}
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
