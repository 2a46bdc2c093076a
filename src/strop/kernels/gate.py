"""The feed-forward block's gate, on the joined output [g, u] of its two projections.

y = g * s * u          s = sigmoid(z)          z = g for SiLU, and 2 sqrt(2 / pi) (g + 0.044715 g^3) for tanh GELU
du = dy * g * s        dg = dy * u * s * (1 + g * (1 - s) * dz/dg)
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from strop.kernels.launch import Int, Pointer, Tile, blocks, kernel, launch, tl, tuned
from strop.kernels.room import roomy

_BLOCK = 1024


def gate(joined: Tensor, gelu: bool = False) -> Tensor:
    if tuned():
        return _Gate.apply(joined, gelu)
    g, u = joined.chunk(2, dim=1)
    return (torch.nn.functional.gelu(g, approximate="tanh") if gelu else torch.nn.functional.silu(g)) * u


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor, gelu: bool) -> Tensor:
        width = joined.shape[1] // 2
        y = roomy(joined, width)
        ctx.grid, ctx.constants = (len(y) * blocks(width, _BLOCK),), {"GELU": gelu, "WIDTH": width, "BLOCK": _BLOCK}
        launch(_forward, ctx.grid, joined, y, y.stride(0), **ctx.constants)
        ctx.save_for_backward(joined)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        (joined,) = ctx.saved_tensors
        out = roomy(joined, joined.shape[1])
        launch(_backward, ctx.grid, joined, dy, out, dy.stride(0), out.stride(0), **ctx.constants)
        return out, None


@kernel
def _sigmoid(g: Tile, GELU: tl.constexpr) -> Tile:
    return tl.sigmoid(g * (1.5957691216 + 0.0713548163 * g * g) if GELU else g)


@kernel
def _forward(
    joined: Pointer, y: Pointer, y_stride: Int, GELU: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = (tl.program_id(0) // tl.cdiv(WIDTH, BLOCK)).to(tl.int64)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    g = tl.load(joined + row * 2 * WIDTH + columns, inside).to(tl.float32)
    u = tl.load(joined + row * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    tl.store(y + row * y_stride + columns, g * _sigmoid(g, GELU) * u, inside)


@kernel
def _backward(
    joined: Pointer, dy_in: Pointer, out: Pointer, dy_stride: Int, out_stride: Int,
    GELU: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) // tl.cdiv(WIDTH, BLOCK)).to(tl.int64)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    g = tl.load(joined + row * 2 * WIDTH + columns, inside).to(tl.float32)
    u = tl.load(joined + row * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    dy = tl.load(dy_in + row * dy_stride + columns, inside).to(tl.float32)
    s, slope = _sigmoid(g, GELU), 1.5957691216 + 0.2140644488 * g * g if GELU else 1.0
    tl.store(out + row * out_stride + columns, dy * u * s * (1 + g * (1 - s) * slope), inside)
    tl.store(out + row * out_stride + WIDTH + columns, dy * g * s, inside)
