"""Catch, a small Gymnasium game that the scripts learn in about a minute on a CPU.

A ball falls down a 7x7 board, and a paddle on the bottom row moves left, stays or moves right. An episode is
six steps, and its return is 1 for a catch and -1 for a miss. CatchDistracting-v0 has one of 8 grey
backgrounds behind each episode, and CatchUnseen-v0 one of 10,000 others.

    python adat_rainbow.py --env examples.catch:Catch-v0 --total-timesteps 1200 --learning-starts 300 \
        --n-step 6 --target-network-frequency 200 --learning-rate 5e-4 --eval-episodes 100
"""

import gymnasium as gym
import numpy as np

CELLS, PIXELS = 7, 12  # along a side of the board, and of a cell


class Catch(gym.Env):
    def __init__(self, backgrounds: range = range(0)) -> None:
        self.observation_space = gym.spaces.Box(0, 255, (CELLS * PIXELS, CELLS * PIXELS), np.uint8)
        self.action_space = gym.spaces.Discrete(3)
        self.backgrounds = backgrounds

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)  # which seeds self.np_random
        self.row, self.column, self.paddle = 0, self.np_random.integers(CELLS), CELLS // 2
        self.background = np.zeros((CELLS, CELLS), np.uint8)
        if self.backgrounds:
            number = self.np_random.choice(self.backgrounds)
            self.background[:] = np.random.default_rng(number).integers(160, size=(CELLS, CELLS))
        return self.observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.paddle = min(max(self.paddle + action - 1, 0), CELLS - 1)
        self.row += 1
        landed = self.row == CELLS - 1
        reward = (1.0 if self.paddle == self.column else -1.0) if landed else 0.0
        return self.observe(), reward, landed, False, {}

    def observe(self) -> np.ndarray:
        board = self.background.copy()
        board[self.row, self.column] = board[-1, self.paddle] = 255
        return board.repeat(PIXELS, axis=0).repeat(PIXELS, axis=1)


gym.register("Catch-v0", f"{__name__}:Catch")
gym.register("CatchDistracting-v0", f"{__name__}:Catch", kwargs={"backgrounds": range(8)})
gym.register("CatchUnseen-v0", f"{__name__}:Catch", kwargs={"backgrounds": range(8, 10_008)})
