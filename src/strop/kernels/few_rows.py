"""linear.py's forward pass for a few rows, where reading the weight is all that takes time.

    u = x A^T          y = x W^T + s u B^T + bias

So W is read as it is stored, in 16, 8 or 4 bits, and never written out. The adapter's second matmul is part of the same
kernel. One row, or two on 4-bit weights, are multiplied element by element; more go through the tensor cores.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from strop.kernels.adapter import Adapter, b_lookup
from strop.kernels.fourbit import SCALE_BLOCK, Packed, four_bit_tile, stored_as
from strop.kernels.fp8_weights import Fp8Weight
from strop.kernels.frozen import Dense, FourBit, Frozen
from strop.kernels.jit import Float, Int, Pointer, Rows, Tile, kernel, tl
from strop.kernels.launch import cdiv, contiguous_rows, dot_block, has_dot, has_fp8, launch, next_power_of_2, use_triton
from strop.kernels.linear import base_weight
from strop.kernels.pdl import wait_before_next, wait_for_inputs

_MAX_ROWS, _MAX_FP8_ROWS = 16, 64  # on more rows, dequantising for cuBLAS is faster
# BLOCK_N (outputs), the largest BLOCK_K (inputs), num_warps and num_stages.
_ADAPTER_TILE = (1, 8192, 8, 1)
_ROW_TILE, _FOUR_BIT_ROW_TILE = (4, 2048, 4, 1), (8, 1024, 4, 1)
_DOT_TILE, _FOUR_BIT_DOT_TILE = (32, 256, 4, 3), (16, 512, 4, 3)


def suits_few_rows(rows: int, weight: Frozen, adapter: Adapter | None) -> bool:
    """Whether `linear_few_rows` can take these, and is the better way. In 16 bits, that is often cuBLAS."""
    if not use_triton() or (rows > 1 and not has_dot()):
        return False
    if isinstance(weight, Dense):
        return rows <= (1 if weight.margin else _MAX_ROWS) and adapter is not None
    if isinstance(weight, Fp8Weight):
        return rows <= _MAX_FP8_ROWS and has_fp8()
    return rows <= _MAX_ROWS and not any(part.shape[1] % part.group for part in weight.parts)


def linear_few_rows(x: Tensor, weight: Frozen, bias: Tensor | None, adapter: Adapter | None) -> Tensor:
    """Without dropout."""
    x, y = contiguous_rows(x), x.new_empty(len(x), weight.outputs)
    lora: tuple[Any, ...] = None, None, None, 0.0
    if adapter:
        u = x.new_empty(len(x), len(adapter.a), dtype=torch.float32)
        _launch(_matvec, _ADAPTER_TILE, x, adapter.a.data, 1.0, u, 0, None, lora)
        lora = u, adapter.b.data, b_lookup(adapter.spans, weight.outputs, x.device), adapter.scale
    by_row, first = len(x) <= (2 if isinstance(weight, FourBit) else 1), 0
    function = _matvec if by_row else _matmul
    tile, four_bit = (_ROW_TILE, _FOUR_BIT_ROW_TILE) if by_row else (_DOT_TILE, _FOUR_BIT_DOT_TILE)
    if isinstance(weight, FourBit):
        for part in weight.parts:
            _launch(function, four_bit, x, part, 1.0, y, first, bias, lora)
            first += part.shape[0]
    elif isinstance(weight, Fp8Weight):
        _launch(function, tile, x, weight.stored, weight.scale, y, 0, bias, lora)
    else:
        _launch(function, tile, x, base_weight(weight), 1.0, y, 0, bias, lora)
    return y


def _launch(
    function: Any, tile: tuple[int, ...], x: Tensor, matrix: Tensor | Packed, factor: float, y: Tensor, first: int,
    bias: Tensor | None, lora: tuple[Any, ...],
) -> None:  # fmt: skip
    """The matrix gives y's columns from `first` on."""
    (tokens, inputs), (u, b, *_), (block_n, block_k, warps, stages) = x.shape, lora, tile
    stored: tuple[Any, ...]
    if isinstance(matrix, Packed):
        words, *others = stored_as(matrix)
        stored, group = (words, inputs // 8, *others), matrix.group
    else:
        stored, group = (matrix, matrix.stride(0), *[None] * 5), None
    rank, ranks = (0, 0) if u is None else (b.shape[1], u.shape[1])
    if function is _matvec:
        programs, own = tokens, {"BLOCK_R": next_power_of_2(rank), "SMALL": tile is _ADAPTER_TILE}
    else:
        programs, own = 1, {"BLOCK_M": dot_block(tokens)}
    launch(
        function, (cdiv(matrix.shape[0], block_n), programs), x, x.stride(0), *stored, factor, y, bias, *lora, tokens,
        first, matrix.shape[0], y.shape[1], INPUTS=inputs, GROUP=group, SCALE_BLOCK=SCALE_BLOCK, RANK=rank, RANKS=ranks,
        BLOCK_N=block_n, BLOCK_K=min(block_k, dot_block(inputs)), num_warps=warps, num_stages=stages, **own,
    )  # fmt: skip


@kernel
def _weight_tile(
    weights: Rows, stride: Int, codebook: Pointer, scales: Pointer, table: Pointer, block_scales: Pointer,
    offset: Pointer, rows: Tile, start: Int, INPUTS: tl.constexpr, GROUP: tl.constexpr, SCALE_BLOCK: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, FOR_DOT: tl.constexpr,
) -> Tile:  # fmt: skip
    if GROUP is None:
        columns = start + tl.arange(0, BLOCK_K)[None, :]
        w = tl.load(weights + rows[:, None].to(tl.int64) * stride + columns, columns < INPUTS, 0.0)
    else:
        w = four_bit_tile(
            weights, codebook, scales, table, block_scales, offset, rows, start, INPUTS, GROUP, SCALE_BLOCK, BLOCK_N,
            BLOCK_K, FOR_DOT,
        )  # fmt: skip
    return w


@kernel
def _matvec(
    x_in: Rows, x_stride: Int, weights: Rows, stride: Int, codebook: Pointer, scales: Pointer, table: Pointer,
    block_scales: Pointer, offset: Pointer, factor: Float, y_out: Pointer, bias: Pointer, u_in: Pointer, b_in: Pointer,
    lookup: Pointer, lora_scale: Float, tokens: Int, first: Int, count: Int, outputs: Int, INPUTS: tl.constexpr,
    GROUP: tl.constexpr, SCALE_BLOCK: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_R: tl.constexpr, SMALL: tl.constexpr, PDL: tl.constexpr = False,
) -> None:  # fmt: skip
    """A program takes one row of x. Outputs beyond the last are clamped for loading, and masked for storing."""
    token, n = tl.program_id(1), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows, sums = tl.minimum(n, count - 1), tl.zeros([BLOCK_N, BLOCK_K // 8], tl.float32)
    for start in tl.static_range(0, INPUTS, BLOCK_K):
        w = _weight_tile(
            weights, stride, codebook, scales, table, block_scales, offset, rows, start, INPUTS, GROUP, SCALE_BLOCK,
            BLOCK_N, BLOCK_K, False,
        )  # fmt: skip
        if start == 0:  # so B and the first tile are on their way while x is still being computed
            if u_in is not None:
                span, ranks = tl.load(lookup + first + rows)[:, None], tl.arange(0, BLOCK_R)[None, :]
                adapted = (span >= 0) & (ranks < RANK)
                b = tl.load(b_in + tl.load(lookup + outputs + first + rows)[:, None] * RANK + ranks, adapted, 0.0)
            if SMALL:
                wait_for_inputs(PDL)
            else:
                wait_before_next(PDL)
            if u_in is not None:
                u = tl.load(u_in + token * RANKS + span * RANK + ranks, adapted, 0.0)
        columns = start + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(x_in + token * x_stride + columns, columns < INPUTS, 0.0)
        sums += tl.sum(tl.reshape(w.to(tl.float32) * x.to(tl.float32), [BLOCK_N, BLOCK_K // 8, 8]), 2)
    y = tl.sum(sums, 1) * factor
    if u_in is not None:
        y += tl.sum(b * u, 1) * lora_scale
    if bias is not None:
        y += tl.load(bias + first + rows)
    tl.store(y_out + token * outputs + first + n, y, n < count)


@kernel
def _matmul(
    x_in: Rows, x_stride: Int, weights: Rows, stride: Int, codebook: Pointer, scales: Pointer, table: Pointer,
    block_scales: Pointer, offset: Pointer, factor: Float, y_out: Pointer, bias: Pointer, u_in: Pointer, b_in: Pointer,
    lookup: Pointer, lora_scale: Float, tokens: Int, first: Int, count: Int, outputs: Int, INPUTS: tl.constexpr,
    GROUP: tl.constexpr, SCALE_BLOCK: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr, PDL: tl.constexpr = False,
) -> None:  # fmt: skip
    """A program takes all rows of x. Those beyond the last are clamped and masked, as outputs are."""
    m, n = tl.arange(0, BLOCK_M), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    x_rows, rows = tl.minimum(m, tokens - 1)[:, None], tl.minimum(n, count - 1)
    y = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    wait_before_next(PDL)
    for start in range(0, INPUTS, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(x_in + x_rows * x_stride + columns, columns < INPUTS, 0.0)
        w = _weight_tile(
            weights, stride, codebook, scales, table, block_scales, offset, rows, start, INPUTS, GROUP, SCALE_BLOCK,
            BLOCK_N, BLOCK_K, True,
        )  # fmt: skip
        y = tl.dot(x, tl.trans(w.to(x.dtype)), y)
    y *= factor
    if u_in is not None:
        span, b_rows = tl.load(lookup + first + rows)[:, None], tl.load(lookup + outputs + first + rows)[:, None]
        for start in range(0, RANKS, 64):
            ranks = start + tl.arange(0, 64)[None, :]
            u = tl.load(u_in + x_rows * RANKS + ranks, ranks < RANKS, 0.0) * lora_scale
            b = tl.load(b_in + b_rows * RANK + ranks % RANK, ranks // RANK == span, 0.0)
            y = tl.dot(u.to(x_in.dtype.element_ty), tl.trans(b.to(x_in.dtype.element_ty)), y)
    if bias is not None:
        y += tl.load(bias + first + rows)[None, :]
    tl.store(y_out + m[:, None] * outputs + first + n[None, :], y, (m[:, None] < tokens) & (n[None, :] < count))
