"""Output gates on each head. After the delta rule, a gated RMSNorm:

    y = n * weight * z * s          n = x / sqrt(mean(x^2) + eps)          s = sigmoid(z)
    dz = dy * n * weight * s * (1 + z * (1 - s))          dx as in norm.py, from g = dy * weight * z * s

After attention, a sigmoid gate with no norm and no weight:

    y = x * s          dz = dy * x * s * (1 - s)          dx = dy * s
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from strop.kernels.jit import Float, Int, Pointer, Rows, kernel, tl
from strop.kernels.launch import cdiv, contiguous_rows, launch, next_power_of_2, use_triton
from strop.kernels.norm import norm_plain
from strop.kernels.padded import gradient_allocator, padded_empty
from strop.kernels.pdl import wait_for_inputs
from strop.kernels.trainable import partial_sums, summed

_TILE_ELEMENTS = 2048


def gated_norm(x: Tensor, z: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """x is [tokens, heads, head_dim]; z and the result are [tokens, heads * head_dim]. No `weight` means no norm."""
    if use_triton():
        return _GatedNorm.apply(x.contiguous(), contiguous_rows(z), weight, eps)
    if weight is None:
        return x.flatten(1) * z.sigmoid()
    return norm_plain(x, weight, eps).flatten(1) * torch.nn.functional.silu(z)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, z: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        y = padded_empty(z, z.shape[1])
        _launch(x, z, weight, y, (None, None, None), eps)
        ctx.save_for_backward(x, z, weight)
        ctx.eps, ctx.allocate = eps, gradient_allocator(z)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, z, weight = ctx.saved_tensors
        dx, dz = torch.empty_like(x), ctx.allocate(z)
        partials = partial_sums(x, _programs(x), x.shape[2], ctx.needs_input_grad[2])
        _launch(x, z, weight, contiguous_rows(dy), (dx, dz, partials), ctx.eps)
        return dx, dz, summed(partials), None


def _programs(x: Tensor) -> int:
    return cdiv(len(x) * x.shape[1], _TILE_ELEMENTS // next_power_of_2(x.shape[2]))


def _launch(x: Tensor, z: Tensor, weight: Tensor | None, y: Tensor, gradients: tuple[Any, ...], eps: float) -> None:
    tokens, heads, head_dim = x.shape
    strides = z.stride(0), y.stride(0), 0 if gradients[1] is None else gradients[1].stride(0)
    launch(
        _gated_norm, (_programs(x),), x, z, weight, y, *gradients, tokens, *strides, eps, HEADS=heads,
        HEAD_DIM=head_dim, BLOCK_D=next_power_of_2(head_dim), TILE=_TILE_ELEMENTS // next_power_of_2(head_dim),
    )  # fmt: skip


@kernel
def _gated_norm(
    x_in: Pointer, z_in: Rows, weight: Pointer, y: Rows, dx: Pointer, dz: Rows, d_weight: Pointer, tokens: Int,
    z_stride: Int, y_stride: Int, dz_stride: Int, eps: Float,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr = False,
) -> None:  # fmt: skip
    """Forward, stores y. Backward (dx is given), `y` holds dy, and it stores dx and dz."""
    wait_for_inputs(PDL)
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    row, columns = (index // HEADS).to(tl.int64), tl.arange(0, BLOCK_D)[None, :]
    offsets, in_row = index.to(tl.int64) * HEAD_DIM + columns, index % HEADS * HEAD_DIM + columns
    mask = (row < tokens) & (columns < HEAD_DIM)
    x = tl.load(x_in + offsets, mask, 0.0).to(tl.float32)
    z = tl.load(z_in + row * z_stride + in_row, mask, 0.0).to(tl.float32)
    s = tl.sigmoid(z)
    n, w, gate, d_gate = x, 1.0, s, s * (1 - s)
    if weight is not None:
        rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps)
        w = tl.load(weight + index * 0 + columns, mask, 0.0).to(tl.float32)
        n, gate, d_gate = x * rstd, z * s, s + z * d_gate
    if dx is None:
        tl.store(y + row * y_stride + in_row, n * w * gate, mask)
    else:
        dy = tl.load(y + row * y_stride + in_row, mask, 0.0).to(tl.float32)
        g = dy * w * gate
        if weight is not None:
            g = (g - n * (tl.sum(g * n, 1, keep_dims=True) / HEAD_DIM)) * rstd
        tl.store(dx + offsets, g, mask)
        tl.store(dz + row * dz_stride + in_row, dy * n * w * d_gate, mask)
        if d_weight is not None:
            partial = tl.sum(dy * n * gate, 0, keep_dims=True)
            tl.store(d_weight + tl.program_id(0).to(tl.int64) * HEAD_DIM + columns, partial, columns < HEAD_DIM)
