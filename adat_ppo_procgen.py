# /// script
# requires-python = ">=3.10,<3.13"
# dependencies = ["torch>=2.11", "gymnasium>=1.4", "tyro>=1.0", "pydantic>=2.10", "tensorboard>=2.21",
#   "tqdm>=4.66", "procgen>=0.10.7; python_version<'3.11' and platform_machine in 'x86_64 AMD64'",
#   "procgen-mirror>=0.10.7; python_version>='3.11' and platform_machine=='x86_64' and sys_platform=='linux'",
#   "filelock>=3.32"]
# ///
"""ADAT + PPO on Procgen.

A reward says little about which pixels matter. The agent's own actions say more: two states in which it
did the same thing probably share whatever made it do so. ADAT (Action-Driven Auxiliary Task) encodes two
random translations of each state, and trains the encoder to tell, for every pair of states, whether the
action was the same. Backgrounds are no help with that, so the policy should carry over to other levels.

Kim, Rho, Kim and Jung, "Action-driven contrastive representation for reinforcement learning",
PLoS ONE 17(3), 2022. https://doi.org/10.1371/journal.pone.0265456
    python adat_ppo_procgen.py --env bigfish                                # the paper's setting
    python adat_ppo_procgen.py --env bigfish --aux none --no-translate-rl   # its baseline, plain PPO
Shapes: N samples or environments, T steps, C channels, H x W pixels, D latent units, A actions.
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
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from hashlib import sha256
from importlib import import_module, metadata, util
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal

os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # torch's idle threads sleep soon, so runs can share cores

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock
from gymnasium import spaces, wrappers
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, TypeAdapter
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

SCRIPT = "adat_ppo_procgen"  # tells the tools what kind of agent this is, so a copy keeps it
Fraction = Annotated[float, Field(ge=0, le=1)]


class RunError(ValueError):
    """A fault that the user can mend."""


def require(condition: Any, message: str, kind: type = RunError) -> None:
    if not condition:
        raise kind(message)


@dataclass(config={"extra": "forbid", "allow_inf_nan": False})
class Args:
    env: Annotated[str, tyro.conf.arg(aliases=["--env-id"])] = "bigfish"  # a game, or a Gymnasium id
    seed: NonNegativeInt = 1  # of the weights, the sampling and the episodes
    exp_name: str = Path(__file__).stem  # a name for the experiment, part of the run folder's
    run_dir: Path | None = None  # by default a new folder under runs/; name a stopped run's to continue it
    allow_edits: bool = False  # continue a run although this file has changed since
    checkpoint_seconds: NonNegativeFloat = 120  # at least, between checkpoints
    track: bool = False  # log to Weights & Biases too
    cuda: bool = True  # train on a GPU if there is one
    cudagraphs: bool = False  # on a GPU, replay acting and updates as CUDA graphs
    bf16: bool = False  # convolve in bfloat16, which is faster where the hardware has it
    total_timesteps: PositiveInt = 40_000_000  # the budget in agent steps, rounded down to whole rollouts
    eval_frequency: PositiveInt = 4_000_000  # agent steps between evaluations; there is always one at the end
    eval_episodes: PositiveInt = 256  # in an evaluation on the test levels, and on the training levels
    distribution_mode: Literal["easy", "hard"] = "easy"  # Procgen's difficulty
    num_levels: NonNegativeInt = 200  # Procgen levels to train on; 0 for all
    action_repeat: PositiveInt | None = None  # frames in an agent step; by default 2 in Procgen, else 1
    frame_stack: PositiveInt = 2  # frames in an observation
    normalize_rewards: bool = False  # in Procgen too, divide rewards by the SD of the return

    aux: Literal["adat", "none"] = "adat"  # the auxiliary loss
    aux_coef: NonNegativeFloat = 1.0  # its weight
    aux_batch_size: Annotated[int, Field(ge=2)] = 32  # samples that it takes from each minibatch
    key_tau: Fraction = 0.001  # 1 - m: how far the key encoder moves towards the query encoder in an update
    translate_rl: bool = True  # PPO sees randomly translated frames too; otherwise centred ones
    latent_size: NonNegativeInt = 50  # D: the encoder's last, linear layer; 0 leaves it out

    num_envs: PositiveInt = 64  # games played side by side
    num_steps: PositiveInt = 256  # agent steps of each game in a rollout
    num_minibatches: PositiveInt = 8  # that a rollout is split into
    update_epochs: PositiveInt = 3  # passes over each rollout
    learning_rate: NonNegativeFloat = 5e-4  # Adam's
    gamma: Fraction = 0.99  # the discount
    gae_lambda: Fraction = 0.95  # how far advantage estimates look ahead
    clip_coef: NonNegativeFloat = 0.2  # epsilon: the clip range of the probability ratio and of the value
    ent_coef: NonNegativeFloat = 0.01  # weight of the entropy bonus
    vf_coef: NonNegativeFloat = 0.5  # weight of the value loss, as in Procgen's own PPO; the paper has 0.01
    max_grad_norm: NonNegativeFloat = 0.5  # gradients are clipped to this norm

    @property
    def method(self) -> str:
        return "PPO+ADAT" if self.aux == "adat" else "PPO+translate" if self.translate_rl else "PPO"


# ---- The paper's idea: ADAT. Each update adds adat_loss(*contrast(obs), actions) on a few samples ----
def translate(images: Tensor, offsets: Tensor, pad: int = 8) -> Tensor:
    """Paste each image on a black canvas, at `offsets` [N, 2]: -> [N, C, H + pad, W + pad]."""
    n, _, h, w = images.shape
    rows, columns = pad - offsets.T
    # A view of every canvas-sized window on the padded image: [N, C, pad + 1, pad + 1, H + pad, W + pad].
    windows = F.pad(images, [pad] * 4).unfold(2, h + pad, 1).unfold(3, w + pad, 1)
    return windows[torch.arange(n, device=images.device), :, rows, columns]


def random_translate(images: Tensor, pad: int = 8) -> Tensor:
    return translate(images, torch.randint(pad + 1, (len(images), 2), device=images.device), pad)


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

PAD = 8  # the network sees a 64x64 frame on a canvas of 72x72
CPU_CHUNK = 32  # samples whose activations a CPU holds at once; a whole minibatch's would take gigabytes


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
        self.convs, self.features, self.bf16 = nn.Sequential(), latent_size or 2592, bf16  # 32 x 9 x 9
        for before, after in [(channels, 16), (16, 32), (32, 32)]:  # each halves the image: 72, 36, 18, 9
            self.convs.append(nn.Conv2d(before, after, 3, padding=1))
            self.convs.extend([nn.MaxPool2d(3, stride=2, padding=1), Residual(after), Residual(after)])
        self.linear = nn.Linear(2592, latent_size) if latent_size else nn.Identity()

    def forward(self, obs: Tensor) -> Tensor:
        x = obs.contiguous(memory_format=torch.channels_last) / 255  # the fastest layout
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.bf16):
            x = self.convs(x).relu()
        return self.linear(x.flatten(1).float())


class Rollout:
    """One iteration's experience, each field [T, N, ...]. Frames lie untranslated, beside their offsets."""

    def __init__(self, steps: int, envs: int, obs_shape: Any, device: torch.device) -> None:
        zeros = partial(torch.zeros, steps, envs, device=device)
        self.obs, self.offsets = zeros(*obs_shape, dtype=torch.uint8), zeros(2, dtype=torch.long)
        self.actions = zeros(dtype=torch.long)
        self.log_probs, self.values, self.rewards, self.dones, self.advantages = (zeros() for _ in range(5))

    def take(self, samples: Tensor) -> SimpleNamespace:
        """Each field, at these of the T x N steps."""
        return SimpleNamespace(**{name: field.flatten(0, 1)[samples] for name, field in vars(self).items()})


class RewardScaler(nn.Module):
    """Divides rewards [N] by the SD, over all steps so far, of the discounted return (Cobbe et al. 2020)."""

    def __init__(self, envs: int, gamma: float) -> None:
        super().__init__()
        self.gamma, self.returns = gamma, nn.Buffer(torch.zeros(envs).double())
        self.sums = nn.Buffer(torch.tensor([1e-4, 0, 1e-4]).double())  # of 1, return, return^2

    def forward(self, rewards: Tensor, dones: Tensor) -> Tensor:
        returns = self.gamma * self.returns + rewards
        self.returns[:] = returns * ~dones
        self.sums.add_((returns[:, None] ** torch.arange(3)).sum(0))  # the powers 0, 1 and 2
        _, mean, square = self.sums / self.sums[0]
        return rewards / (square - mean**2 + 1e-8).sqrt()


# ---- Environment ----

GAMES = """bigfish bossfight caveflyer chaser climber coinrun dodgeball fruitbot heist jumper leaper maze
    miner ninja plunder starpilot""".split()
NO_KEY = 4  # the action that does nothing


def find_game(name: str) -> str | None:
    game = re.sub(r"[\W_]", "", name.lower())
    return game if game in GAMES else None


class Procgen(gym.vector.VectorEnv):
    """Games that step together. The step that ends an episode returns the next one's first observation."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def __init__(self, num_envs: int, repeat: int, stack: int, **options: Any) -> None:
        require(util.find_spec("procgen"), "there is no Procgen. It needs x86-64 and Python 3.10 to 3.12")
        self.num_envs, self.repeat, self.stack, self.options = num_envs, repeat, stack, options
        self.single_observation_space = spaces.Box(0, 255, (3 * stack, 64, 64), np.uint8)
        self.single_action_space, self.open_games = spaces.Discrete(15), ExitStack()
        self.close = self.open_games.close  # type: ignore  # left to the garbage collector, games can hang

    def reset(self, *, seed: Any = None, **_: Any) -> tuple:
        sys.modules["gym_notices"] = None  # type: ignore  # or the old gym says that it is unmaintained
        make = partial(import_module("procgen").ProcgenGym3Env, num_threads=torch.get_num_threads() - 1)
        self.games = make(self.num_envs, rand_seed=seed, **self.options)  # it takes a seed only now
        self.open_games.callback(self.games.close)
        self.obs = torch.as_tensor(self.games.observe()[1]["rgb"]).movedim(3, 1).repeat(1, self.stack, 1, 1)
        return self.obs, {}

    def step(self, actions: np.ndarray) -> tuple:
        rewards, dones = np.zeros(self.num_envs), np.zeros(self.num_envs, bool)
        for _ in range(self.repeat):
            self.games.act(np.where(dones, NO_KEY, actions))  # a new episode waits out the repeat
            reward, seen, first = self.games.observe()
            rewards += reward * ~dones
            dones |= first
        self.obs = torch.cat([self.obs[:, 3:], torch.as_tensor(seen["rgb"]).movedim(3, 1)], dim=1)
        self.obs[dones] = self.obs[dones, -3:].repeat(1, self.stack, 1, 1)
        return self.obs, rewards, dones, np.zeros_like(dones), {}  # Procgen does not flag a time limit


def make_own_env(name: str, repeat: int) -> Any:
    sys.path.insert(0, "")  # so that `module:Id-v0` finds a module in the working directory
    try:
        env: Any = gym.make(name.lstrip("./:"))
    except (gym.error.Error, ModuleNotFoundError) as error:
        raise RunError(f"--env {name} is none of {GAMES}, and Gymnasium cannot make it: {error}") from error
    shape, actions = env.observation_space.shape or (), env.action_space
    is_image = len(shape) in (2, 3) and env.observation_space == spaces.Box(0, 255, shape, np.uint8)
    require(is_image and shape[2:] <= shape, f"{name} observes no [H, W, C] of 0..255. See examples/envs.py")
    require(isinstance(actions, spaces.Discrete), f"{name}'s actions are not Discrete. Try rqdia_drq_dmc.py")
    env = wrappers.TransformAction(env, lambda action: action + actions.start, spaces.Discrete(actions.n))
    return wrappers.RepeatAction(wrappers.TimeLimit(env, env.spec.max_episode_steps or 27_000), repeat)


def stack_frames(env: Any, count: int, size: int, border: int = 0) -> Any:
    """Observe the last `count` images as one [C, H, W], each resized to `size` and given a black border."""

    def fit(image: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(np.atleast_3d(image).astype(np.float32)).movedim(2, 0)
        return F.pad(F.adaptive_avg_pool2d(x, size), [border] * 4).round().byte().numpy()

    channels, h, w = shape = fit(env.observation_space.high).shape
    env = wrappers.TransformObservation(env, fit, spaces.Box(0, 255, shape, np.uint8))
    return wrappers.ReshapeObservation(wrappers.FrameStackObservation(env, count), (count * channels, h, w))


def make_env(args: Args, num_envs: int = 1, test: bool = False) -> Any:
    """Training has the first --num-levels levels, and a test the next 100,000."""
    if game := find_game(args.env):
        start, count = (args.num_levels, 100_000) if test else (0, args.num_levels)
        levels = dict(distribution_mode=args.distribution_mode, start_level=start, num_levels=count)
        envs: Any = Procgen(num_envs, args.action_repeat or 2, args.frame_stack, env_name=game, **levels)
    else:
        makers = [lambda: stack_frames(make_own_env(args.env, args.action_repeat or 1), args.frame_stack, 64)]
        envs = gym.vector.SyncVectorEnv(makers * num_envs, autoreset_mode="SameStep")
        envs._add_info = lambda infos, info, n: {n: info} | infos  # by game: not every info fits an array
    return wrappers.vector.RecordEpisodeStatistics(envs)


# ---- Agent and training ----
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
        """The log-probabilities [N, A] and values [N] of frames placed on the canvas at `offsets`."""
        hidden = self.hidden(self.encoder(translate(obs, offsets, PAD))).relu()
        return self.policy(hidden).log_softmax(1), self.critic(hidden).squeeze(1)

    @torch.no_grad()
    def act(self, obs: Any) -> tuple:
        """Sampled actions, their log-probabilities, the values, and the offsets that gave them."""
        offsets = torch.full((len(obs), 2), PAD // 2, device=self.device)  # centred
        if self.training and self.args.translate_rl:
            offsets.random_(PAD + 1)
        log_probs, values = self(torch.as_tensor(obs, device=self.device), offsets)
        actions = F.gumbel_softmax(log_probs).argmax(1)  # the Gumbel-max trick: a draw from the policy
        return actions, log_probs.gather(1, actions[:, None]).squeeze(1), values, offsets

    def value(self, obs: Any) -> Tensor:
        return self.act(obs)[2]

    def update(self, rollout: Rollout, samples: Tensor) -> dict:
        """One gradient step on a minibatch. `samples` number the rollout's steps, in random order."""
        args = self.args
        self.optimizer.zero_grad()
        logs = self.ppo_backward(rollout, samples)
        if args.aux == "adat":
            batch = rollout.take(samples[: args.aux_batch_size])
            queries, keys = self.contrast(batch.obs)
            logs["aux_loss"] = adat_loss(queries, keys, batch.actions)
            (args.aux_coef * logs["aux_loss"]).backward()
        logs["grad_norm"] = nn.utils.clip_grad_norm_(self.trained, args.max_grad_norm)
        self.optimizer.step()
        if args.aux == "adat":
            self.contrast.update_keys(args.key_tau)
        return {name: value.detach() for name, value in logs.items()}

    def ppo_backward(self, rollout: Rollout, samples: Tensor) -> dict:
        """Accumulate the gradient of PPO's loss, chunk by chunk."""
        args, logs = self.args, dict[str, Tensor]()
        std, mean = torch.std_mean(rollout.advantages.flatten()[samples])
        for chunk in samples.split(CPU_CHUNK if samples.is_cpu else len(samples)):
            old, share = rollout.take(chunk), len(chunk) / len(samples)
            log_probs, values = self(old.obs, old.offsets)  # as seen when acting, so ratios start at 1
            log_ratios = log_probs.gather(1, old.actions[:, None]).squeeze(1) - old.log_probs
            advantages = (old.advantages - mean) / (std + 1e-8)
            policy = policy_loss(log_ratios, advantages, args.clip_coef)
            value = value_loss(values, old.values, old.values + old.advantages, args.clip_coef)
            entropy = -(log_probs.exp() * log_probs).sum(1).mean()
            (share * (policy + args.vf_coef * value - args.ent_coef * entropy)).backward()
            kl, far = log_ratios.expm1() - log_ratios, log_ratios.expm1().abs() > args.clip_coef  # to log
            terms = dict(policy_loss=policy, value_loss=value, entropy=entropy, approx_kl=kl, clipfrac=far)
            logs = {name: logs.get(name, 0) + (share * x.detach()).mean() for name, x in terms.items()}
        return logs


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


def play(agent: Agent, args: Args, test: bool) -> list:
    """Each episode has a game of its own and is played to its end, so short episodes are not favoured."""
    scores: list = []
    while n := min(args.eval_episodes - len(scores), 64):
        with closing(make_env(args, n, test)) as envs, tqdm(desc="Evaluating", leave=False) as bar:
            obs, _ = envs.reset(seed=random.getrandbits(31))
            returns, actions, playing = np.zeros(n), np.zeros(n, int), np.ones(n, bool)
            while playing.any():
                actions[playing] = agent.act(obs[playing])[0].tolist()
                obs, rewards, terminated, truncated, _ = envs.step(actions)
                returns += playing * rewards
                playing &= ~(terminated | truncated)
                bar.update()
        scores += returns.tolist()
    return scores


def evaluate(agent: Agent, args: Args) -> dict:
    with own_randomness(f"evaluate {args.seed}"):
        results = {"returns": play(agent, args, test=True)}
        return results | {"train_returns": play(agent, args, test=False)} if find_game(args.env) else results


def train(args: Args) -> float:
    """Train, and return the last evaluation's mean on the test levels."""
    size, splits = args.num_envs * args.num_steps, args.num_minibatches
    require(args.total_timesteps >= size, f"--total-timesteps must cover a rollout of {size} steps")
    require(size % splits == 0 and size > splits, f"--num-minibatches must divide {size} into 2 or more")
    args = Args(**dict(vars(args), env=find_game(args.env) or args.env))  # type: ignore
    device = torch.device("cuda" if args.cuda and torch.cuda.device_count() else "cpu")
    has_bf16 = device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
    require(has_bf16 or not args.bf16, "this CPU has no bfloat16 instructions, so --bf16 would be slower")
    with own_randomness(f"weights {args.seed}"), closing(make_env(args, args.num_envs)) as envs, Run() as run:
        agent = Agent(args, envs.single_observation_space.shape, envs.single_action_space.n, device)
        rollout = Rollout(args.num_steps, args.num_envs, envs.single_observation_space.shape, device)
        scaler = RewardScaler(args.num_envs, args.gamma)
        act, update = agent.act, partial(agent.update, rollout)
        if args.cudagraphs and device.type == "cuda":  # a replay runs no Python: only tensors may change
            act, update = (import_module("tensordict.nn").CudaGraphModule(f, warmup=3) for f in (act, update))
        if (score := run.open(args, agent=agent, optimizer=agent.optimizer, scaler=scaler)) is not None:
            return score

        step, game = run.step, find_game(args.env)
        obs, _ = envs.reset(seed=reseed(f"train {args.seed} {step}"))  # after a stop, new episodes begin
        while step + size <= args.total_timesteps:
            run.checkpoint(step)
            for t in range(args.num_steps):
                rollout.obs[t] = torch.as_tensor(obs)
                actions, rollout.log_probs[t], rollout.values[t], rollout.offsets[t] = act(rollout.obs[t])
                obs, rewards, terminated, truncated, info = envs.step(actions.cpu().numpy())
                rewards, dones = torch.as_tensor(rewards), torch.as_tensor(terminated | truncated)
                if args.normalize_rewards or not game:
                    rewards = scaler(rewards, dones)
                if game:  # a user's rewards are never clipped
                    rewards = rewards.clamp(-10, 10) if args.normalize_rewards else rewards.clamp(-1, 1)
                rollout.actions[t], rollout.rewards[t], rollout.dones[t] = actions, rewards, dones
                for n in np.flatnonzero(dones):
                    run.log_episode(step + n + 1, info["episode"]["r"][n], info["episode"]["l"][n])
                    if not terminated[n]:  # a time limit keeps the bootstrap
                        rollout.rewards[t, n] += args.gamma * agent.value(info[n]["final_obs"][None])[0]
                step += args.num_envs
                run.bar.update(args.num_envs / 8)  # acting takes about an eighth of the time
            experience = rollout.rewards, rollout.values, rollout.dones, agent.value(obs)
            rollout.advantages[:] = compute_gae(*experience, args.gamma, args.gae_lambda)

            logs = []
            for _ in range(args.update_epochs):
                for samples in torch.randperm(size, device=device).chunk(splits):
                    logs.append(update(samples))
                    run.bar.update(len(samples) * 7 / 8 // args.update_epochs)  # and learning the rest
            run.log(step, "losses", **{name: sum(log[name] for log in logs) / len(logs) for name in logs[0]})

            if step % args.eval_frequency < size and step + size <= args.total_timesteps:
                run.log_evaluation(step, evaluate(agent.eval(), args))
                agent.train()
        return run.finish(step, evaluate(agent.eval(), args))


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
