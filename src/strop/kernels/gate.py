"""The feed-forward block's gate (SwiGLU), on the joined output [g, u] of its two projections.

y = g * s * u          s = sigmoid(g)
du = dy * g * s        dg = dy * u * s * (1 + g * (1 - s))
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from strop.kernels.launch import Int, Pointer, blocks, kernel, launch, tl, tuned
from strop.kernels.room import roomy

_BLOCK = 1024


def gate(joined: Tensor) -> Tensor:
    if tuned():
        return _Gate.apply(joined)
    g, u = joined.chunk(2, dim=1)
    return torch.nn.functional.silu(g) * u


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor) -> Tensor:
        width = joined.shape[1] // 2
        y = roomy(joined, width)
        launch(_forward, (len(y) * blocks(width, _BLOCK),), joined, y, y.stride(0), WIDTH=width, BLOCK=_BLOCK)
        ctx.save_for_backward(joined)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (joined,) = ctx.saved_tensors
        tokens, width = dy.shape
        out = roomy(joined, 2 * width)
        grid = (tokens * blocks(width, _BLOCK),)
        launch(_backward, grid, joined, dy, out, dy.stride(0), out.stride(0), WIDTH=width, BLOCK=_BLOCK)
        return out


@kernel
def _forward(joined: Pointer, y: Pointer, y_stride: Int, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = (tl.program_id(0) // tl.cdiv(WIDTH, BLOCK)).to(tl.int64)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    g = tl.load(joined + row * 2 * WIDTH + columns, inside).to(tl.float32)
    u = tl.load(joined + row * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    tl.store(y + row * y_stride + columns, g * tl.sigmoid(g) * u, inside)


@kernel
def _backward(
    joined: Pointer, dy_in: Pointer, out: Pointer, dy_stride: Int, out_stride: Int,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) // tl.cdiv(WIDTH, BLOCK)).to(tl.int64)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    g = tl.load(joined + row * 2 * WIDTH + columns, inside).to(tl.float32)
    u = tl.load(joined + row * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    dy = tl.load(dy_in + row * dy_stride + columns, inside).to(tl.float32)
    s = tl.sigmoid(g)
    tl.store(out + row * out_stride + columns, dy * u * s * (1 + g * (1 - s)), inside)
    tl.store(out + row * out_stride + WIDTH + columns, dy * g * s, inside)
