"""Where activations and gradients are written, so that none has to be copied for the product that reads it.

A kernel whose output feeds a linear layer leaves ROOM unused columns after each row. The layer writes its adapter's
low-rank values there, and multiplies activation and adapter in one product (see linear.py).
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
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


def split_columns(joined: Tensor, widths: Sequence[int]) -> tuple[Tensor, ...]:
    """`joined.split`, with places for the parts' gradients side by side in one matrix (see `gradient_place`)."""
    made: list[Tensor] = []

    def place(index: int, like: Tensor) -> Tensor:
        made[:] = made or [roomy(like, sum(widths))]
        return made[0].split(list(widths), 1)[index]

    parts = _Split.apply(joined, list(widths), place, made)
    for index, part in enumerate(parts):
        part.__dict__["place"] = partial(place, index)
    return parts


def gradient_place(x: Tensor) -> Callable[[Tensor], Tensor]:
    """What gives an empty matrix for x's gradient, given a tensor of its type and length. Only one reader may ask."""
    shape = x.shape
    return x.__dict__.pop("place", lambda like: like.new_empty(shape))


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor, widths: list[int], place: Any, made: list[Tensor]) -> tuple[Tensor, ...]:
        ctx.place, ctx.made = place, made
        return joined.split(widths, 1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        for index, gradient in enumerate(gradients):
            if (place := ctx.place(index, gradient)).data_ptr() != gradient.data_ptr():
                place.copy_(gradient)
        return ctx.made.pop(), None, None, None
