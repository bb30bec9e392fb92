"""An ordinary DQN on Catch. The lines marked ADAT add that loss to it, and those marked rQdia the other.

python -m examples.dqn --adat
python -m examples.dqn --rqdia
"""

import copy
import random
from collections import deque

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn

from adat_rainbow import Contrast, adat_loss, random_translate  # ADAT
from rqdia_der_atari import random_shift, rqdia_loss  # rQdia


class QNetwork(nn.Module):
    def __init__(self, num_actions: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(  # takes 84x84 images, and no other size
            nn.Conv2d(1, 16, 8, stride=4),
            nn.ReLU(),
            nn.Conv2d(16, 16, 4, stride=2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16 * 9 * 9, 128),
        )
        self.head = nn.Sequential(nn.ReLU(), nn.Linear(128, num_actions))

    def forward(self, obs: Tensor) -> Tensor:
        return self.head(self.encoder(obs))


def to_tensor(obs: np.ndarray) -> Tensor:
    return torch.tensor(obs)[None] / 255  # [1, 84, 84]


def greedy(q_network: QNetwork, obs: np.ndarray) -> int:
    with torch.no_grad():
        return int(q_network(to_tensor(obs)[None]).argmax())


def evaluate(q_network: QNetwork, env: gym.Env, episodes: int = 100) -> float:
    total = 0.0
    for episode in range(episodes):
        obs, done = env.reset(seed=episode)[0], False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(greedy(q_network, obs))
            total, done = total + float(reward), terminated or truncated
    return total / episodes


def train(adat: bool = False, rqdia: bool = False, steps: int = 3000, seed: int = 1) -> float:
    """Train a DQN on Catch, and return its mean return: 1 is perfect, and a random agent gets -0.7."""
    random.seed(seed)
    torch.manual_seed(seed)
    env, replay = gym.make("examples.catch:Catch-v0"), deque[tuple](maxlen=10_000)
    q_network = QNetwork(num_actions=3)
    target_network = copy.deepcopy(q_network)
    optimizer = torch.optim.Adam(q_network.parameters(), lr=1e-3)
    contrast = Contrast(q_network.encoder, 128, lambda x: random_translate(x)[..., 4:-4, 4:-4])  # ADAT
    optimizer.add_param_group({"params": [contrast.W]})  # ADAT

    obs, _ = env.reset(seed=seed)
    for step in range(1, steps + 1):
        epsilon = max(1 - 2 * step / steps, 0.05)
        action = random.randrange(3) if random.random() < epsilon else greedy(q_network, obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        replay.append((to_tensor(obs), action, np.float32(reward), to_tensor(next_obs), terminated))
        obs = env.reset()[0] if terminated or truncated else next_obs
        if step < 200:
            continue

        states, actions, rewards, next_states, terminals = torch.utils.data.default_collate(
            random.sample(replay, 32)
        )
        with torch.no_grad():
            targets = rewards + 0.99 * ~terminals * target_network(next_states).amax(1)
        q_values = q_network(states)
        loss = F.mse_loss(q_values.gather(1, actions[:, None]).squeeze(1), targets)
        if adat:
            queries, keys = contrast(states)  # ADAT
            loss = loss + adat_loss(queries, keys, actions)  # ADAT
        if rqdia:
            loss = loss + rqdia_loss(q_values, q_network(random_shift(states)))  # rQdia
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        contrast.update_keys(tau=0.001)  # ADAT
        if step % 100 == 0:
            target_network.load_state_dict(q_network.state_dict())
    return evaluate(q_network, env)


if __name__ == "__main__":
    print(f"Score {tyro.cli(train):g}")
