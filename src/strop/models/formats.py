"""The formats of frozen weights, by the names that `--weights` takes."""

from collections.abc import Callable

import torch
from torch import Tensor

from strop.kernels.eightbit import EightBit
from strop.kernels.fourbit import Packed
from strop.kernels.frozen import Dense, FourBit, Frozen
from strop.models.figquant import pack_classic, pack_figquant
from strop.models.nf4 import pack_nf4

FORMATS: dict[str, Callable[[Tensor], Packed]] = {
    "nf4": pack_nf4,
    "figquant": pack_figquant,
    "figquant-classic": pack_classic,
}


def pack(weight: Tensor, name: str) -> Packed:
    """One projection's matrix in the four-bit format `name`, on the device that it is on."""
    return FORMATS[name](weight.detach())


def held(weight: Tensor, name: str) -> Frozen:
    """One projection's matrix in any format. `framed` gives its values."""
    if name == "bf16":
        return Dense(weight.bfloat16())
    return EightBit.of([weight], torch.float32) if name == "fp8" else FourBit((pack(weight, name),), torch.float32)
