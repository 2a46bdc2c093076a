"""The four-bit formats, by the names that `--weights` takes."""

from collections.abc import Callable

from torch import Tensor

from strop.kernels.fourbit import Packed
from strop.models.figquant import pack_classic, pack_figquant
from strop.models.nf4 import pack_nf4

FORMATS: dict[str, Callable[[Tensor], Packed]] = {
    "nf4": pack_nf4,
    "figquant": pack_figquant,
    "figquant-classic": pack_classic,
}


def pack(weight: Tensor, name: str) -> Packed:
    """One projection's matrix in the format `name`, on the device that it is on."""
    return FORMATS[name](weight.detach())
