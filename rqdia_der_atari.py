"""rQdia + Data-Efficient Rainbow (DER) on Atari 100k.

Moving a frame by a few pixels changes nothing about the game, so it should change no Q-value. A TD loss
only ever corrects the action that was taken. rQdia adds a loss on all the others too: it runs the network
on a clean and on an augmented copy of each state, and penalises any difference between the two, for every
action. It needs no negative samples, no second encoder and no new parameters.

"rQdia: Regularizing Q-Value Distributions With Image Augmentation". https://github.com/slerman12/rQdia

    python rqdia_der_atari.py --env ms_pacman              # the paper's setting
    python rqdia_der_atari.py --env ms_pacman --aux none   # its baseline, DER
    python rqdia_der_atari.py --env pong --seed 2 --augmentation intensity

Shapes: N samples, C channels (stacked frames), H x W pixels, D features, A actions, Z atoms.
"""

import copy
import difflib
import hashlib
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

SCRIPT = "rqdia_der_atari"


@dataclass
class Args:
    """Train DER + rQdia on an Atari game. The defaults are the paper's; the same command again continues a run."""

    env: Annotated[str, tyro.conf.arg(aliases=["--env-id"])] = "ms_pacman"
    """an Atari game; however it is spelt, the protocol is Atari 100k's"""
    seed: int = 1
    """seeds the weights, the sampling and the games' no-ops"""
    exp_name: str = SCRIPT
    """a name for the experiment, part of the run folder's"""
    run_dir: Path | None = None
    """the run folder; by default one under runs/, named after the settings"""
    cuda: bool = True
    """train on a GPU if there is one"""
    cudagraphs: bool = False
    """on a GPU, replay acting and updates as CUDA graphs"""
    total_timesteps: int = 100_000
    """the budget in agent steps (4 frames each)"""
    eval_frequency: int = 50_000
    """agent steps between evaluations; there is always one at the end"""
    eval_episodes: int = 10
    """whole games in an evaluation"""

    aux: Literal["rqdia", "none"] = "rqdia"
    """the auxiliary loss"""
    aux_coef: float = 1.0
    """weight of the auxiliary loss"""
    augmentation: Literal["shift", "intensity", "shift-intensity"] = "shift"
    """aug: shift is what the authors ran, intensity what the paper names"""
    rqdia_target: Literal["log-probs", "q"] = "log-probs"
    """what to keep equal: log-probabilities of returns (Figure 5) or expected Q-values (Equation 3)"""

    buffer_size: int = 100_000
    """agent steps that replay holds"""
    learning_starts: int = 1_600
    """the agent step of the first update, if replay has a whole n-step return by then"""
    batch_size: int = 32
    """N: samples in an update"""
    n_step: int = 20
    """n: rewards summed before the bootstrap"""
    gamma: float = 0.99
    """gamma: the discount"""
    learning_rate: float = 1e-4
    """Adam's learning rate"""
    max_grad_norm: float = 10.0
    """gradients are clipped to this norm"""
    target_network_frequency: int = 2_000
    """agent steps between copies to the target network"""
    priority_exponent: float = 0.5
    """omega: a step is sampled in proportion to its TD loss to this power"""
    priority_beta: float = 0.4
    """beta: the importance weights' exponent at the first update; it rises to 1"""

    def __post_init__(self) -> None:
        require_range(self, "seed", 0, 2**32 - 1)
        require_range(self, "total_timesteps eval_frequency eval_episodes n_step target_network_frequency", 1)
        require_range(self, "batch_size", 2)
        require_range(self, "aux_coef learning_starts", 0)
        require_range(self, "learning_rate max_grad_norm", 1e-12)
        require_range(self, "gamma priority_exponent priority_beta", 0, 1)
        require(self.buffer_size >= self.batch_size, f"--buffer-size must be at least --batch-size, {self.batch_size}")

    @property
    def method(self) -> str:
        return "DER+rQdia" if self.aux == "rqdia" else "DER"


# ---- The paper's idea: rQdia ----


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
    """How far the predictions [N, A, Z] for all actions move under augmentation. Both sides get a gradient.

    Given Q-values [N, A] instead, this is Equation 3.
    """
    return F.mse_loss(aug_log_probs, log_probs)


# ---- Rainbow ----


def project_distribution(next_probs: Tensor, returns: Tensor, discounts: Tensor, support: Tensor) -> Tensor:
    """The distribution of return + discount * z, moved back onto the evenly spaced atoms z (Bellemare et al. 2017).

    `next_probs` is [N, Z]; `returns` and `discounts` are [N], and a discount of 0 is a terminal.
    """
    moved = (returns[:, None] + discounts[:, None] * support).clamp(support[0], support[-1])  # Tz, [N, Z]
    last = len(support) - 1
    position = (moved - support[0]) / (support[-1] - support[0]) * last  # in atoms
    below = position.long().clamp(0, last - 1)
    upper_share = position - below  # each Tz splits its mass between its two neighbours, by nearness
    projected = torch.zeros_like(next_probs).scatter_add(1, below, next_probs * (1 - upper_share))
    return projected.scatter_add(1, below + 1, next_probs * upper_share)


# ---- Networks ----

STACK = 4
FEATURES = 576
ATOMS = 51


class Encoder(nn.Module):
    """Conv2d(4, 32, 5, stride=5), ReLU, Conv2d(32, 64, 5, stride=5), ReLU: pixels in 0..255 [N, 4, H, W] -> [N, 576].

    The windows do not overlap, so each convolution is a linear layer over patches, which a CPU trains faster.
    They reach only the top left 75x75 pixels, of an 84- or a 92-pixel image alike, as in both papers.
    """

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Linear(5 * 5 * STACK, 32)
        self.conv2 = nn.Linear(5 * 5 * 32, 64)

    def forward(self, obs: Tensor) -> Tensor:
        pixels = torch.stack(obs[:, :, :75, :75].unbind(1), dim=3)  # [N, 75, 75, C]
        # Along either axis, 75 = 3 windows of conv2 x 5 windows of conv1 x 5 pixels. Pair the axes up at each level.
        patches = pixels.view(-1, 3, 5, 5, 3, 5, 5 * STACK).permute(0, 1, 4, 2, 5, 3, 6).reshape(-1, 5 * 5 * STACK)
        x = F.linear(patches.float(), self.conv1.weight / 255, self.conv1.bias).relu_()  # [N * 9 * 25, 32]
        return self.conv2(x.view(-1, 5 * 5 * 32)).relu_().view(-1, FEATURES)


class NoisyLinear(nn.Module):
    """A linear layer with learnt, factorised noise on its weights (Fortunato et al. 2018); none in eval mode."""

    noise_in: Tensor
    noise_out: Tensor

    def __init__(self, inputs: int, outputs: int, sigma0: float = 0.1) -> None:
        super().__init__()
        self.mean = nn.Linear(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma0 / math.sqrt(inputs)))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma0 / math.sqrt(inputs)))
        self.register_buffer("noise_in", torch.zeros(inputs), persistent=False)
        self.register_buffer("noise_out", torch.zeros(outputs), persistent=False)

    def redraw_noise(self) -> None:
        for noise in (self.noise_in, self.noise_out):
            torch.copysign(noise.normal_().abs().sqrt(), noise, out=noise)  # f(x) = sign(x) sqrt|x|

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return self.mean(x)
        weight = torch.addcmul(self.mean.weight, self.weight_sigma, torch.outer(self.noise_out, self.noise_in))
        return F.linear(x, weight, torch.addcmul(self.mean.bias, self.bias_sigma, self.noise_out))


class QNetwork(nn.Module):
    """For each action, log-probabilities of the returns in `support`: [N, 4, H, W] -> [N, A, Z]."""

    support: Tensor

    def __init__(self, num_actions: int) -> None:
        super().__init__()
        self.encoder = Encoder()
        self.value = nn.Sequential(NoisyLinear(FEATURES, 256), nn.ReLU(), NoisyLinear(256, ATOMS))
        self.advantage = nn.Sequential(NoisyLinear(FEATURES, 256), nn.ReLU(), NoisyLinear(256, num_actions * ATOMS))
        self.register_buffer("support", torch.linspace(-10, 10, ATOMS), persistent=False)
        self.noisy = [layer for layer in self.modules() if isinstance(layer, NoisyLinear)]

    def forward(self, obs: Tensor) -> Tensor:
        features = self.encoder(obs)
        advantages = self.advantage(features).view(len(obs), -1, ATOMS)
        logits = self.value(features)[:, None] + advantages - advantages.mean(1, keepdim=True)  # dueling
        return logits.log_softmax(2)

    def q_values(self, log_probs: Tensor) -> Tensor:
        return log_probs.exp() @ self.support

    def redraw_noise(self) -> None:
        for layer in self.noisy:
            layer.redraw_noise()


# ---- Replay and environment ----

FRAME_SKIP = 4
MAX_FRAMES = 108_000


class Step(NamedTuple):
    obs: np.ndarray  # [4, 84, 84], the oldest frame first
    action: int
    reward: float  # raw
    next_obs: np.ndarray
    terminal: bool  # a life was lost, or the game: nothing to bootstrap from
    last: bool  # the game is over, or out of time


class Batch(NamedTuple):
    obs: Tensor
    actions: Tensor
    returns: Tensor  # the next n clipped rewards, discounted; fewer where the life or the time ends first
    discounts: Tensor  # of the bootstrap from next_obs
    next_obs: Tensor
    weights: Tensor  # for importance sampling


class Replay:
    """Prioritised n-step replay (Schaul et al. 2016). It stores each frame once; a stack is four frame numbers."""

    def __init__(self, args: Args, device: torch.device, time_limit: int = MAX_FRAMES // FRAME_SKIP - 8) -> None:
        self.args, self.capacity = args, min(args.buffer_size, args.total_timesteps)
        zeros = partial(allocate, device, "--buffer-size")
        span = self.capacity + args.n_step + STACK  # a frame a step, and one more for each game that runs out of time
        self.frames = zeros(span + span // time_limit + 2, 84, 84, dtype=torch.uint8)
        self.stacks = zeros(self.capacity, 2, STACK, dtype=torch.long)  # of obs and of next_obs
        self.actions = zeros(self.capacity, dtype=torch.long)
        self.returns, self.discounts = zeros(self.capacity), zeros(self.capacity)
        self.priorities = zeros(self.capacity, dtype=torch.float64)  # 0 in unwritten slots
        self.max_priority = zeros(dtype=torch.float64) + 1
        self.count = zeros(dtype=torch.long)  # steps_added, on the device, for sampling
        self.steps_added = self.frames_added = 0
        self.stack: list[int] = []  # of the present observation; empty between games
        self.waiting: list[tuple[list[int], int, float]] = []  # stack, action and reward of steps short of n rewards

    def add(self, step: Step) -> None:
        """A step waits until n rewards have followed it, or its life or game ends. Only then does it get a slot."""
        self.stack = self.stack or [self.add_frame(step.obs[-1])] * STACK
        self.waiting.append((self.stack, step.action, max(-1.0, min(step.reward, 1.0))))
        if not (step.last and step.terminal):  # nothing reads the frame after a game over
            self.stack = [*self.stack[1:], self.add_frame(step.next_obs[-1])]
        while self.waiting and (len(self.waiting) == self.args.n_step or step.terminal or step.last):
            slot, gamma = self.steps_added % self.capacity, self.args.gamma
            self.returns[slot] = sum(gamma**k * reward for k, (_, _, reward) in enumerate(self.waiting))
            self.discounts[slot] = 0 if step.terminal else gamma ** len(self.waiting)
            stack, action, _ = self.waiting.pop(0)
            self.stacks[slot], self.actions[slot] = torch.tensor([stack, self.stack]), action
            self.priorities[slot] = self.max_priority
            self.steps_added += 1
        self.count.fill_(self.steps_added)
        if step.last:
            self.stack = []

    def add_frame(self, frame: np.ndarray) -> int:
        slot = self.frames_added % len(self.frames)
        self.frames[slot] = torch.from_numpy(frame)
        self.frames_added += 1
        return slot

    def observations(self, stacks: Tensor) -> Tensor:
        return self.frames.index_select(0, stacks.flatten()).view(-1, STACK, 84, 84)

    def sample(self, beta: Tensor) -> tuple[Tensor, Batch]:
        """Split the total priority into N equal parts and draw a step from each. Returns their slots too."""
        n, cumulative = self.args.batch_size, self.priorities.cumsum(0)
        draws = torch.arange(n, device=beta.device) + torch.rand(n, dtype=torch.float64, device=beta.device)
        slots = torch.searchsorted(cumulative, draws / n * cumulative[-1])
        slots = slots.minimum(self.count.clamp(max=self.capacity) - 1)  # rounding must not reach an unwritten slot
        weights = self.priorities[slots] ** -beta  # w = (size * P)^-beta, whose constants cancel below
        obs, next_obs = map(self.observations, self.stacks[slots].unbind(1))
        fields = self.actions[slots], self.returns[slots], self.discounts[slots]
        return slots, Batch(obs, *fields, next_obs, (weights / weights.max()).float())

    def set_priorities(self, slots: Tensor, td_losses: Tensor) -> None:
        priorities = td_losses.double().clamp(min=1e-12) ** self.args.priority_exponent
        self.priorities[slots] = priorities
        self.max_priority.clamp_(min=priorities.max())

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


def import_atari() -> tuple[Any, Any]:
    try:
        import ale_py.roms
        import cv2
    except ImportError as error:
        sys.exit(f"error: {error}. Run: pip install ale-py opencv-python-headless")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return ale_py, cv2


def find_env(name: str) -> str:
    ale_py, _ = import_atari()
    bare = re.sub(r"(?i)^ALE/|(NoFrameskip|Deterministic)?(-v\d)?$", "", name.strip())
    game = match_name(bare, ale_py.roms.get_all_rom_ids())
    require(ale_py.ALEInterface.isSupportedROM(ale_py.roms.get_rom_path(game)), f"--env: {game} needs two players")
    return game


class Env:
    """Atari 100k's protocol: the minimal action set, no sticky actions, random no-ops, grey 84x84 frames."""

    def __init__(self, game: str, seed: int, purpose: str) -> None:
        ale_py, cv2 = import_atari()
        self.rom, self.seed, self.purpose = ale_py.roms.get_rom_path(game), seed, purpose
        self.shrink = partial(cv2.resize, dsize=(84, 84), interpolation=cv2.INTER_AREA)
        self.ale = ale_py.ALEInterface()
        self.ale.setFloat("repeat_action_probability", 0.0)
        self.ale.setInt("max_num_frames_per_episode", MAX_FRAMES)
        self.reset(0)

    def reset(self, episode: int) -> None:
        """Start game number `episode` from a fresh emulator, so that its number and actions determine it."""
        seed = make_seeds(self.seed, f"{self.purpose} {episode}", 1)[0]
        self.ale.setInt("random_seed", seed)
        self.ale.loadROM(self.rom)
        self.ale.reset_game()
        self.action_set = self.ale.getMinimalActionSet()
        for _ in range(1 + seed % 30):
            self.ale.act(0)
        self.screen = self.ale.getScreenGrayscale()
        self.obs = np.stack([self.shrink(self.screen)] * STACK)
        self.episode, self.score = episode, 0.0
        self.actions: list[int] = []

    def step(self, action: int) -> Step:
        obs, lives, reward = self.obs, self.ale.lives(), 0.0
        for _ in range(FRAME_SKIP):
            reward += self.ale.act(self.action_set[action])
            previous, self.screen = self.screen, self.ale.getScreenGrayscale()
            if self.ale.game_over():
                break
        frame = self.shrink(np.maximum(previous, self.screen))  # some sprites are drawn only in every other frame
        self.obs = np.concatenate([obs[1:], frame[None]])
        self.score += reward
        self.actions.append(action)
        terminal = self.ale.lives() < lives or self.ale.game_over(with_truncation=False)
        return Step(obs, action, reward, self.obs, terminal, self.ale.game_over())

    def state_dict(self) -> dict[str, Any]:
        return {"episode": self.episode, "actions": self.actions}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Play the game again. The emulator's own saved state is incomplete: qbert diverges from it."""
        self.reset(state["episode"])
        for action in state["actions"]:
            self.step(action)


def observe(env: Env, device: torch.device) -> Tensor:
    return torch.from_numpy(env.obs)[None].to(device)


# ---- Agent and training ----


class Agent(nn.Module):
    def __init__(self, args: Args, num_actions: int, device: torch.device) -> None:
        super().__init__()
        self.args, self.device = args, device
        self.online = QNetwork(num_actions)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.to(device)
        self.trained = [p for p in self.parameters() if p.requires_grad]
        self.optimizer = torch.optim.Adam(self.trained, args.learning_rate, eps=1.5e-4, fused=True)

    def q_values(self, obs: Tensor) -> Tensor:
        return self.online.q_values(self.online(obs))

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        """The greedy actions. In training, new noise at every step is all the exploration there is."""
        if self.training:
            self.online.redraw_noise()
        return self.q_values(obs).argmax(1)

    def update(self, replay: Replay, beta: Tensor) -> dict[str, Tensor]:
        slots, batch = replay.sample(beta)
        self.target.redraw_noise()
        targets = self.targets(batch)

        if self.args.aux == "rqdia":  # one pass for both views: the same weights and the same noise
            views = torch.cat([batch.obs, augment(batch.obs, self.args.augmentation)])
            log_probs, aug_log_probs = self.online(views).chunk(2)
        else:
            log_probs = self.online(batch.obs)
        taken = log_probs[torch.arange(len(slots), device=self.device), batch.actions]  # [N, Z]
        td_losses = -(targets * taken).sum(1)  # cross-entropy
        loss = (batch.weights * td_losses).mean()
        logs = {"td_loss": td_losses.mean(), "q_values": self.online.q_values(taken).mean()}

        if self.args.aux == "rqdia":
            if self.args.rqdia_target == "q":
                log_probs, aug_log_probs = map(self.online.q_values, (log_probs, aug_log_probs))
            logs["aux_loss"] = rqdia_loss(log_probs, aug_log_probs)
            loss = loss + self.args.aux_coef * batch.weights.mean() * logs["aux_loss"]  # as if in each sample's loss

        self.optimizer.zero_grad()
        loss.backward()
        logs["grad_norm"] = nn.utils.clip_grad_norm_(self.trained, self.args.max_grad_norm)
        self.optimizer.step()
        replay.set_priorities(slots, td_losses.detach())
        return {name: value.detach() for name, value in logs.items()}

    @torch.no_grad()
    def targets(self, batch: Batch) -> Tensor:
        """Double Q: the online network picks the next action, and the target network says what it is worth."""
        best = self.online.q_values(self.online(batch.next_obs)).argmax(1)
        next_probs = self.target(batch.next_obs)[torch.arange(len(best), device=self.device), best].exp()
        return project_distribution(next_probs, batch.returns, batch.discounts, self.online.support)


def evaluation_action(agent: Agent, env: Env, rng: np.random.Generator) -> int:
    """Greedy, but for one action in a thousand, which gets a stuck game going again."""
    return int(rng.integers(len(env.action_set)) if rng.random() < 0.001 else agent.act(observe(env, agent.device)))


def evaluate(agent: Agent, args: Args) -> dict[str, list[float]]:
    """Raw scores of whole games, with the noise off."""
    env, rng, returns = Env(args.env, args.seed, "evaluate"), np.random.default_rng(args.seed), []
    agent.eval()
    for episode in range(args.eval_episodes):
        env.reset(episode)
        while not env.ale.game_over():
            env.step(evaluation_action(agent, env, rng))
        returns.append(env.score)
    agent.train()
    return {"returns": returns}


def train(args: Args) -> float:
    """Train, or continue the run with these settings, and return its score."""
    args = replace(args, env=find_env(args.env))
    if args.total_timesteps < args.learning_starts:
        print("warning: the budget ends before --learning-starts, so nothing will be learnt", file=sys.stderr)
    device = set_up(args)
    env, replay = Env(args.env, args.seed, "train"), Replay(args, device)
    agent = Agent(args, len(env.action_set), device)
    act = graphed(args, device, agent.act)
    update = graphed(args, device, partial(agent.update, replay), agent.optimizer)

    with open_run(args, device, {"agent": agent, "optimizer": agent.optimizer, "replay": replay, "env": env}) as run:
        for step in run.steps(partial(evaluate, agent, args), stride=1, log_every=100):
            played = env.step(int(act(observe(env, device))))
            replay.add(played)
            if played.last:
                run.log_episode(step, env.score, len(env.actions))
                env.reset(env.episode + 1)
            if step >= args.learning_starts and replay.steps_added:
                progress = (step - args.learning_starts) / max(args.total_timesteps - args.learning_starts, 1)
                beta = args.priority_beta + (1 - args.priority_beta) * progress
                run.losses = update(torch.full((), beta, device=device))
            if step % args.target_network_frequency == 0:
                agent.target.load_state_dict(agent.online.state_dict())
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
