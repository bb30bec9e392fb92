# /// script
# requires-python = ">=3.10"
# dependencies = ["torch>=2.11", "gymnasium>=1.4", "ale-py>=0.11", "opencv-python-headless>=4.10",
#                 "tyro>=1.0", "pydantic>=2.10", "tensorboard>=2.21", "tqdm>=4.66", "filelock>=3.32"]
# ///
"""ADAT + Data-Efficient Rainbow (DER) on Atari 100k.

A reward says little about which pixels matter. The agent's own actions say more: two states in which it
did the same thing probably share whatever made it do so. ADAT (Action-Driven Auxiliary Task) encodes two
random translations of each state, and trains the encoder to tell, for every pair of states, whether the
action was the same. Early actions are poor labels, so Unbiased Sampling ("ADAT+") leans to recent ones.

Kim, Rho, Kim and Jung, "Action-driven contrastive representation for reinforcement learning",
PLoS ONE 17(3), 2022. https://doi.org/10.1371/journal.pone.0265456
    python adat_rainbow.py --env ms_pacman              # the paper's setting, ADAT+
    python adat_rainbow.py --env ms_pacman --aux none   # its base, DER
Shapes: N samples, C channels (stacked frames), H x W pixels, D features, A actions, Z atoms.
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
from contextlib import ExitStack, contextmanager
from functools import partial
from hashlib import sha256
from importlib import import_module, metadata, util
from itertools import accumulate
from pathlib import Path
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
from tqdm import tqdm, trange

SCRIPT = "adat_rainbow"  # tells the tools what kind of agent this is, so a copy keeps it
Fraction = Annotated[float, Field(ge=0, le=1)]


class RunError(ValueError):
    """A fault that the user can mend."""


def require(condition: Any, message: str, kind: type = RunError) -> None:
    if not condition:
        raise kind(message)


@dataclass(config={"extra": "forbid", "allow_inf_nan": False})
class Args:
    env: Annotated[str, tyro.conf.arg(aliases=["--env-id"])] = "ms_pacman"  # a game, or a Gymnasium id
    seed: NonNegativeInt = 1  # of the weights, the sampling and the episodes
    exp_name: str = Path(__file__).stem  # a name for the experiment, part of the run folder's
    run_dir: Path | None = None  # by default a new folder under runs/; name a stopped run's to continue it
    allow_edits: bool = False  # continue a run although this file has changed since
    checkpoint_seconds: NonNegativeFloat = 120  # at least, between checkpoints
    track: bool = False  # log to Weights & Biases too
    cuda: bool = True  # train on a GPU if there is one
    cudagraphs: bool = False  # on a GPU, replay acting and updates as CUDA graphs
    total_timesteps: PositiveInt = 100_000  # the budget in agent steps (4 frames each on Atari)
    eval_frequency: PositiveInt = 50_000  # agent steps between evaluations; there is always one at the end
    eval_episodes: PositiveInt = 10  # whole games in an evaluation
    sticky_actions: bool = False  # Atari repeats the previous action in a quarter of the frames
    whole_frame: bool = False  # read all 84x84 pixels of Atari, and not the papers' top left 75x75

    aux: Literal["adat", "curl", "none"] = "adat"  # the auxiliary loss
    aux_coef: NonNegativeFloat = 1.0  # its weight
    unbiased_sampling: bool = True  # its batch is the newer half of twice as many uniform draws
    key_tau: Fraction = 0.001  # 1 - m: how far the key encoder moves towards the query encoder in an update
    translate_rl: bool = False  # the TD loss sees translated frames too, and the network grows to hold them

    buffer_size: Annotated[int, Field(ge=2)] = 100_000  # frames that replay holds
    learning_starts: NonNegativeInt = 1_600  # the agent step of the first update
    batch_size: PositiveInt = 32  # N: samples in an update
    n_step: PositiveInt = 20  # n: rewards summed before the bootstrap
    gamma: Fraction = 0.99  # the discount
    v_min: float = -10.0  # the lowest discounted return that the network can predict
    v_max: float = 10.0  # and the highest
    learning_rate: NonNegativeFloat = 1e-4  # Adam's
    max_grad_norm: NonNegativeFloat = 10.0  # gradients are clipped to this norm
    target_network_frequency: PositiveInt = 2_000  # agent steps between copies to the target network
    priority_exponent: Fraction = 0.5  # omega: a step is drawn in proportion to its TD loss to this power
    priority_beta: Fraction = 0.4  # the importance weights' exponent at the first update; it rises to 1

    @property
    def method(self) -> str:
        if self.aux == "none":
            return "DER+translate" if self.translate_rl else "DER"
        return self.aux.upper() + ("+" if self.unbiased_sampling else "")


# ---- The paper's idea: ADAT. Each update adds adat_loss(*contrast(obs), actions) on its own batch ----
def random_translate(images: Tensor, pad: int = 8) -> Tensor:
    """Paste each image [N, C, H, W] at random on a black canvas: -> [N, C, H + pad, W + pad]."""
    n, _, h, w = images.shape
    rows, columns = pad - torch.randint(pad + 1, (n, 2), device=images.device).T
    # A view of every canvas-sized window on the padded image: [N, C, pad + 1, pad + 1, H + pad, W + pad].
    windows = F.pad(images, [pad] * 4).unfold(2, h + pad, 1).unfold(3, w + pad, 1)
    return windows[torch.arange(n, device=images.device), :, rows, columns]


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


def unbiased_sample(size: Tensor, batch_size: int) -> Tensor:
    """Unbiased Sampling: the newest N of 2N uniform draws from 0 (the oldest step) to `size` - 1."""
    draws = torch.rand(2 * batch_size, dtype=torch.float64, device=size.device) * size
    return draws.long().topk(batch_size).values


# ---- Rainbow ----

STACK = 4  # frames in an observation
ATOMS = 51


def project_distribution(next_probs: Tensor, returns: Tensor, discounts: Tensor, support: Tensor) -> Tensor:
    """The distribution [N, Z] of return + discount * z, moved back onto the atoms (Bellemare et al. 2017)."""
    moved = (returns[:, None] + discounts[:, None] * support).clamp(support[0], support[-1])  # Tz, [N, Z]
    distances = (moved[:, :, None] - support).abs() / (support[1] - support[0])  # in atoms, [N, Z, Z]
    return (next_probs[:, :, None] * (1 - distances).relu()).sum(1)  # each Tz's two neighbours share its mass


class Encoder(nn.Module):
    """Pixels in 0..255 [N, C, H, W] -> [N, D], from the top left `reach` x `reach` of them."""

    def __init__(self, channels: int, reach: int) -> None:
        super().__init__()
        self.reach, self.features = reach, 64 * (reach // 25) ** 2  # two strides of 5 leave 1 pixel in 25
        self.conv1, self.conv2 = nn.Conv2d(channels, 32, 5, stride=5), nn.Conv2d(32, 64, 5, stride=5)

    def forward(self, obs: Tensor) -> Tensor:
        x = F.pad(obs, [0, self.reach - obs.shape[3], 0, self.reach - obs.shape[2]])  # cuts, or adds black
        x = torch.stack(x.unbind(1), 3).movedim(3, 1).float()  # channels last in memory, which is fastest
        x = F.conv2d(x, self.conv1.weight / 255, self.conv1.bias, 5)  # conv1, sparing the pixels a division
        return self.conv2(x.relu_()).relu_().flatten(1)


class NoisyLinear(nn.Module):
    """A linear layer with learnt, factorised noise (Fortunato et al. 2018), which is off in eval mode."""

    def __init__(self, inputs: int, outputs: int, sigma0: float = 0.1) -> None:
        super().__init__()
        self.mean = nn.Linear(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma0 / inputs**0.5))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma0 / inputs**0.5))
        self.noise_in = nn.Buffer(torch.zeros(inputs), persistent=False)
        self.noise_out = nn.Buffer(torch.zeros(outputs), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return self.mean(x)
        weight = self.mean.weight.addcmul(self.weight_sigma, self.noise_out.outer(self.noise_in))
        return F.linear(x, weight, self.mean.bias + self.bias_sigma * self.noise_out)


class QNetwork(nn.Module):
    """For each action, log-probabilities of the returns in `support`: [N, C, H, W] -> [N, A, Z]."""

    def __init__(self, encoder: Encoder, num_actions: int, v_min: float, v_max: float) -> None:
        super().__init__()
        self.encoder, d = encoder, encoder.features
        self.value = nn.Sequential(NoisyLinear(d, 256), nn.ReLU(), NoisyLinear(256, ATOMS))
        self.advantage = nn.Sequential(NoisyLinear(d, 256), nn.ReLU(), NoisyLinear(256, num_actions * ATOMS))
        self.support = nn.Buffer(torch.linspace(v_min, v_max, ATOMS), persistent=False)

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
    """Prioritised n-step replay (Schaul et al. 2016): a ring of slots, each a frame and the step from it."""

    def __init__(self, size: int, obs_shape: Any, n_step: int, gamma: float) -> None:
        super().__init__()
        self.n_step, self.gamma = n_step, gamma
        self.capacity = size = size + n_step + STACK
        self.frames = nn.Buffer(torch.zeros(size, obs_shape[0] // STACK, *obs_shape[1:], dtype=torch.uint8))
        self.ages = nn.Buffer(torch.zeros(size, dtype=torch.long))  # earlier frames of the same episode
        self.actions = nn.Buffer(torch.zeros(size, dtype=torch.long))
        self.returns = nn.Buffer(torch.zeros(size))  # of the next n steps, or fewer if the life ends
        self.discounts = nn.Buffer(torch.zeros(size))  # of the bootstrap after those
        self.next_slots = nn.Buffer(torch.zeros(size, dtype=torch.long))  # to bootstrap from
        self.priorities = nn.Buffer(torch.zeros(size, dtype=torch.float64))  # 0 until a step has its return
        self.max_priority = nn.Buffer(torch.ones((), dtype=torch.float64))
        self.newest = nn.Buffer(torch.zeros(1, dtype=torch.long))  # `slot`, where a GPU can read it
        self.slot, self.waiting = -1, list[float]()  # the newest frame's; the rewards of the steps that wait

    def start_episode(self, obs: Tensor) -> None:
        self.finish_steps(keep=0, terminal=False)  # a time limit keeps the bootstrap
        self.add_frame(obs, age=0)

    def add(self, action: int, reward: float, next_obs: Tensor, terminal: Any) -> None:
        self.actions[self.slot].fill_(action)  # unlike an assignment, this does not wait for a GPU
        self.waiting.append(reward)
        self.add_frame(next_obs, age=self.ages[self.slot] + 1)
        self.finish_steps(0 if terminal else self.n_step - 1, terminal)

    def finish_steps(self, keep: int, terminal: bool) -> None:
        """Give all waiting steps but the last `keep` their n-step return, and the highest priority so far."""
        while (n := len(self.waiting)) > keep:
            slot = self.slot - n
            self.returns[slot].fill_(sum(self.gamma**k * reward for k, reward in enumerate(self.waiting)))
            self.discounts[slot].fill_(0 if terminal else self.gamma**n)
            self.next_slots[slot].fill_(self.slot)
            self.priorities[slot] = self.max_priority
            self.waiting.pop(0)

    def add_frame(self, obs: Tensor, age: Any) -> None:
        self.slot = (self.slot + 1) % self.capacity
        self.frames[self.slot] = obs.chunk(STACK)[-1]
        self.ages[self.slot].fill_(age)
        self.newest.fill_(self.slot)
        self.priorities[(self.slot + STACK - 1) % self.capacity].fill_(0)  # its stack has just lost a frame

    def observations(self, slots: Tensor) -> Tensor:
        """The stack that ends at each slot, [N, C, H, W]. An episode's first frame fills in for earlier."""
        back = torch.arange(STACK - 1, -1, -1, device=slots.device).minimum(self.ages[slots, None])
        frames = self.frames.index_select(0, (slots[:, None] - back).flatten() % self.capacity)
        return frames.view(len(slots), -1, *frames.shape[2:])

    def sample(self, n: int, beta: Tensor) -> tuple:
        """A slot from each of N equal parts of the total priority, and its importance weight."""
        cumulative = self.priorities.cumsum(0)
        draws = torch.arange(n, device=beta.device) + torch.rand(n, dtype=torch.float64, device=beta.device)
        slots = torch.searchsorted(cumulative, (draws / n).clamp(1e-15, 1) * cumulative[-1])
        weights = self.priorities[slots] ** -beta  # w = (size * P)^-beta, whose constants cancel below
        return slots, (weights / weights.max()).float()

    def sample_by_age(self, n: int, unbiased: bool) -> Tensor:
        """Slots for ADAT, drawn with no regard to priority."""
        counts = (self.priorities > 0).cumsum(0)  # of the steps up to each slot
        size, wrapped = counts[-1], counts[self.newest]  # in a ring, the oldest step follows the newest
        ranks = unbiased_sample(size, n) if unbiased else (torch.rand(n, device=size.device) * size).long()
        return torch.searchsorted(counts, (wrapped + ranks) % size + 1)

    def set_priorities(self, slots: Tensor, td_losses: Tensor, exponent: float) -> None:
        priorities = td_losses.nan_to_num().double().clamp(min=1e-12) ** exponent
        self.priorities[slots] = priorities
        self.max_priority.clamp_(min=priorities.max())

    def get_extra_state(self) -> tuple:
        return self.slot, self.waiting

    def set_extra_state(self, state: tuple) -> None:
        self.slot, self.waiting = state


# ---- Environment ----
def find_game(name: str) -> str | None:
    """The game that is meant by ms_pacman, MsPacman, ALE/MsPacman-v5 or MsPacmanNoFrameskip-v4, if any."""
    import_module("ale_py")  # registers the games
    games = {s.name.lower(): s.kwargs["game"] for s in gym.registry.values() if s.namespace == "ALE"}
    return games.get(re.sub(r"ale_py:|ale/|noframeskip|deterministic|-v[45]$|[\W_]", "", name.lower()))


def make_own_env(name: str) -> Any:
    sys.path.insert(0, "")  # so that `module:Id-v0` finds a module in the working directory
    try:
        env: Any = gym.make(name.lstrip("./:"))
    except (gym.error.Error, ModuleNotFoundError) as error:
        raise RunError(f"--env {name} is no Atari game, and Gymnasium cannot make it: {error}") from error
    shape, actions = env.observation_space.shape or (), env.action_space
    is_image = len(shape) in (2, 3) and env.observation_space == spaces.Box(0, 255, shape, np.uint8)
    require(is_image and shape[2:] <= shape, f"{name} observes no [H, W, C] of 0..255. See examples/envs.py")
    require(isinstance(actions, spaces.Discrete), f"{name}'s actions are not Discrete. Try rqdia_drq_dmc.py")
    env = wrappers.TransformAction(env, lambda action: action + actions.start, spaces.Discrete(actions.n))
    return wrappers.TimeLimit(env, env.spec.max_episode_steps or 27_000)


def stack_frames(env: Any, count: int, size: int, border: int = 0) -> Any:
    """Observe the last `count` images as one [C, H, W], each resized to `size` and given a black border."""

    def fit(image: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(np.atleast_3d(image).astype(np.float32)).movedim(2, 0)
        return F.pad(F.adaptive_avg_pool2d(x, size), [border] * 4).round().byte().numpy()

    channels, h, w = shape = fit(env.observation_space.high).shape
    env = wrappers.TransformObservation(env, fit, spaces.Box(0, 255, shape, np.uint8))
    return wrappers.ReshapeObservation(wrappers.FrameStackObservation(env, count), (count * channels, h, w))


def make_env(args: Args) -> Any:
    """Atari 100k's protocol: 4 frames a step, 1 to 30 no-ops, grey 84x84 frames, at most 108k a game."""
    if not (game := find_game(args.env)):  # the border keeps every pixel in sight under augmentation
        return stack_frames(make_own_env(args.env), STACK, 84, border=4)
    options = dict(obs_type="grayscale", frameskip=1, repeat_action_probability=0.25 * args.sticky_actions)
    env = import_module("ale_py").AtariEnv(game, **options)
    env = wrappers.AtariPreprocessing(env, noop_max=30 if "NOOP" in env.get_action_meanings() else 0)
    env = wrappers.TimeLimit(env, 27_000)
    return stack_frames(env, STACK, 84, 4) if args.whole_frame else wrappers.FrameStackObservation(env, STACK)


# ---- Agent and training ----
class Agent(nn.Module):
    def __init__(self, args: Args, obs_shape: Any, num_actions: int, device: torch.device) -> None:
        super().__init__()
        self.args, self.device = args, device
        reach = 100 if obs_shape[-1] > 84 or args.translate_rl else 75  # 100 holds any augmented frame
        encoder = Encoder(obs_shape[0], reach)
        self.online = QNetwork(encoder, num_actions, args.v_min, args.v_max)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        if args.aux != "none":  # the projection g of Algorithm 1 follows the Q-network's own encoder
            self.contrast = Contrast(nn.Sequential(encoder, nn.Linear(encoder.features, 128)), 128)
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.trained = [p for p in self.parameters() if p.requires_grad]
        adam = partial(torch.optim.Adam, fused=True, capturable=args.cudagraphs)
        self.optimizer = adam(self.trained, args.learning_rate, eps=1.5e-4)

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        """The greedy actions. In training, new noise at every step is all the exploration there is."""
        if self.training:
            self.online.redraw_noise()
        obs = F.pad(obs, [4] * 4) if self.args.translate_rl else obs  # the middle one of the translations
        return self.online.q_values(self.online(obs)).argmax(1)

    def update(self, replay: Replay, beta: Tensor) -> dict:
        args = self.args
        slots, weights = replay.sample(args.batch_size, beta)
        obs, next_obs = replay.observations(slots), replay.observations(replay.next_slots[slots])
        if args.translate_rl:
            obs, next_obs = random_translate(obs), random_translate(next_obs)
        rows = torch.arange(len(slots), device=self.device)

        with torch.no_grad():  # double Q: the online network picks the next action, and the target values it
            self.target.redraw_noise()
            best = self.online.q_values(self.online(next_obs)).argmax(1)
            next_probs = self.target(next_obs)[rows, best].exp()
            returns, discounts = replay.returns[slots], replay.discounts[slots]
            targets = project_distribution(next_probs, returns, discounts, self.online.support)

        taken = self.online(obs)[rows, replay.actions[slots]]  # log-probabilities [N, Z]
        td_losses = -(targets * taken).sum(1)  # cross-entropy
        loss = (weights * td_losses).mean()
        logs = {"td_loss": td_losses.mean(), "q_values": self.online.q_values(taken).mean()}

        if args.aux != "none":
            aux_slots = replay.sample_by_age(args.batch_size, args.unbiased_sampling)
            queries, keys = self.contrast(replay.observations(aux_slots))
            if args.aux == "adat":
                logs["aux_loss"] = adat_loss(queries, keys, replay.actions[aux_slots])
            else:  # CURL's InfoNCE (Equation 3): a query's only positive is the key of its own state
                logs["aux_loss"] = F.cross_entropy(queries @ keys.T, rows)
            loss = loss + args.aux_coef * logs["aux_loss"]

        self.optimizer.zero_grad()
        loss.backward()
        logs["grad_norm"] = nn.utils.clip_grad_norm_(self.trained, args.max_grad_norm)
        self.optimizer.step()
        if args.aux != "none":
            self.contrast.update_keys(args.key_tau)
        replay.set_priorities(slots, td_losses.detach(), args.priority_exponent)
        return {name: value.detach() for name, value in logs.items()}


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
    """Raw scores of whole games. One action in a thousand is random, which gets a stuck game going again."""
    returns = [0.0] * args.eval_episodes
    with own_randomness(f"evaluate {args.seed}"), make_env(args) as env:
        for episode in trange(args.eval_episodes, desc="Evaluating", leave=False):
            obs, _ = env.reset(seed=reseed(f"evaluate {args.seed} {episode}"))
            terminated = truncated = False
            while not (terminated or truncated):
                greedy = agent.act(torch.as_tensor(obs[None], device=agent.device))
                action = random.randrange(env.action_space.n) if random.random() < 0.001 else int(greedy)
                obs, reward, terminated, truncated, _ = env.step(action)
                returns[episode] += float(reward)
    return {"returns": returns}


def train(args: Args) -> float:
    """Train, and return the last evaluation's mean."""
    require(args.v_min < args.v_max, "--v-min must be below --v-max")
    args = Args(**dict(vars(args), env=find_game(args.env) or args.env))  # type: ignore
    device = torch.device("cuda" if args.cuda and torch.cuda.device_count() else "cpu")
    with own_randomness(f"weights {args.seed}"), make_env(args) as env, Run() as run:
        agent = Agent(args, env.observation_space.shape, env.action_space.n, device)
        size = min(args.buffer_size, 2 * args.total_timesteps)  # a step fills two slots at most
        replay = Replay(size, env.observation_space.shape, args.n_step, args.gamma).to(device)
        act, update = agent.act, partial(agent.update, replay)
        if args.cudagraphs and device.type == "cuda":  # a replay runs no Python: only tensors may change
            act, update = (import_module("tensordict.nn").CudaGraphModule(f, warmup=3) for f in (act, update))
        if (score := run.open(args, agent=agent, optimizer=agent.optimizer, replay=replay)) is not None:
            return score

        game, done = find_game(args.env), True  # so the first step begins an episode
        for step in range(run.step + 1, args.total_timesteps + 1):
            if done:  # between episodes, a checkpoint needs no simulator's or generator's state
                run.checkpoint(step - 1)
                next_obs, info = env.reset(seed=reseed(f"train {args.seed} {step}"))
                obs, rewards = torch.as_tensor(next_obs, device=device), []
                replay.start_episode(obs)

            action = int(act(obs[None]))
            if step >= args.learning_starts and step > args.n_step:  # a GPU does this while the game steps
                beta = np.interp(step, [args.learning_starts, args.total_timesteps], [args.priority_beta, 1])
                losses = update(torch.full((), beta.item(), device=device))
                if step % 100 == 0:
                    run.log(step, "losses", **losses)
            if step % args.target_network_frequency == 0:
                agent.target.load_state_dict(agent.online.state_dict())

            lives = game and info["lives"]  # on Atari, losing one ends the bootstrap
            next_obs, reward, terminated, truncated, info = env.step(action)
            obs = torch.as_tensor(next_obs, device=device)
            rewards.append(reward)
            reward = float(np.sign(reward) if game else reward)  # Atari's protocol clips them for learning
            replay.add(action, reward, obs, terminal=terminated or (game and info["lives"] < lives))
            run.bar.update()
            if done := terminated or truncated:
                run.log_episode(step, sum(rewards), len(rewards))
                to_go = list(accumulate(rewards[::-1], lambda later, now: now + args.gamma * later))
                inside = game or args.v_min <= min(to_go) <= max(to_go) <= args.v_max  # within the atoms
                require(inside, f"widen --v-min, --v-max: returns reach {min(to_go):g} to {max(to_go):g}")

            if step % args.eval_frequency == 0 and step < args.total_timesteps:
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
