"""A frozen weight, however it is stored, as a matrix with a margin of spare rows and columns (see linear.py)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from strop.kernels.eightbit import EightBit
from strop.kernels.fourbit import Packed, expand


@dataclass(frozen=True)
class Dense:
    stored: Tensor  # [outputs + margin, inputs + margin]
    margin: int = 0

    @property
    def nbytes(self) -> int:
        return self.stored.nbytes

    @property
    def outputs(self) -> int:
        return len(self.stored) - self.margin

    def framed(self) -> Tensor:
        return self.stored


@dataclass(frozen=True)
class FourBit:
    parts: tuple[Packed, ...]  # joined projections are quantised one by one, as other tools quantise them
    dtype: torch.dtype
    margin: int = 0

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def outputs(self) -> int:
        return sum(part.shape[0] for part in self.parts)

    def framed(self) -> Tensor:
        """The weight lives for one product; the allocator hands the same block to the next."""
        heights = [part.shape[0] for part in self.parts]
        inputs = self.parts[0].shape[1]
        frame = self.parts[0].codebook.new_empty(self.outputs + self.margin, inputs + self.margin, dtype=self.dtype)
        for part, out in zip(self.parts, frame[: self.outputs, :inputs].split(heights), strict=True):
            expand(part, out)
        return frame


Frozen = Dense | FourBit | EightBit
