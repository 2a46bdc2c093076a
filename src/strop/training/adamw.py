"""AdamW on one flat vector. torch.optim gives the same values, but takes a second to import."""

import math

import torch
from torch import Tensor

_EPS = 1e-8


class AdamW:
    def __init__(self, values: Tensor, betas: tuple[float, float], decay: float) -> None:
        self.values, self.betas, self.decay = values, betas, decay
        self.mean, self.square = torch.zeros_like(values), torch.zeros_like(values)

    def update(self, gradients: Tensor, step: int, rate: float) -> None:
        """Take step number `step`, counted from 1. Uses `gradients` as its scratch space."""
        first, second = self.betas
        self.mean.lerp_(gradients, 1 - first)
        self.square.mul_(second).addcmul_(gradients, gradients, value=1 - second)
        if self.decay:
            self.values.mul_(1 - rate * self.decay)
        correction = math.sqrt(1 - second**step)
        spread = torch.sqrt(self.square, out=gradients).add_(_EPS * correction)
        self.values.addcdiv_(self.mean, spread, value=-rate * correction / (1 - first**step))
