"""Spare columns beside an activation.

A kernel whose output feeds a linear layer leaves ROOM unused columns after each row. The layer writes its adapter's
low-rank values there, and multiplies activation and adapter in one product (see linear.py).
"""

from torch import Tensor

ROOM = 128


def roomy(like: Tensor, width: int) -> Tensor:
    """An empty matrix with as many rows as `like`, and room beside them."""
    whole = like.new_empty(len(like), width + ROOM)
    part = whole[:, :width].data  # no view to autograd, which would take a write to the room for a write to it
    part.__dict__["whole"] = whole
    return part


def claim(part: Tensor) -> Tensor | None:
    """`part` together with its room, if it has any. Only the first to ask gets it."""
    return part.__dict__.pop("whole", None)
