"""The LoRA adapters of one fused linear layer, and their small kernels.

Projections that read the same input (q, k and v; gate and up) share one matmul. Each keeps its own A and B: the As are
stacked, and each B covers its projection's span of the output columns.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from strop.kernels.dropout import Dropout, keep_mask, read_rng
from strop.kernels.jit import Float, Int, Pointer, Rows, Strided, kernel, tl
from strop.kernels.launch import cdiv, contiguous_rows, dot_block, hopper, launch
from strop.kernels.pdl import wait_for_inputs


@dataclass(frozen=True)
class Adapter:
    a: Tensor  # fp32 [spans * rank, inputs]; its gradient is added to `.grad` in place, as is b's
    b: Tensor  # fp32 [outputs in the spans, rank]
    spans: tuple[tuple[int, int], ...]  # start and stop of each adapted projection's output columns
    scale: float
    dropout: Dropout | None = None
    magnitude: Tensor | None = None  # DoRA's: fp32, one for each row of b

    def parts(self) -> Iterator[tuple[slice, slice, slice]]:
        """For each projection: its output columns, its rows of a, and its rows of b."""
        rank, offset = self.b.shape[1], 0
        for index, (start, stop) in enumerate(self.spans):
            yield slice(start, stop), slice(index * rank, (index + 1) * rank), slice(offset, offset + stop - start)
            offset += stop - start


def write_margin(adapter: Adapter, augmented: Tensor, margin: int) -> None:
    """Fill the margin of linear.py's augmented weight: A below W, scale * B beside it, and zeros elsewhere."""
    outputs, inputs = augmented.shape[0] - margin, augmented.shape[1] - margin
    lookup = b_lookup(adapter.spans, outputs, augmented.device)
    launch(
        _write_margin, (cdiv(outputs, 32) + cdiv(inputs, 32),), augmented, adapter.a, adapter.b, lookup,
        outputs, inputs, len(adapter.a), adapter.scale, RANK=adapter.b.shape[1], MARGIN=margin, BLOCK=32,
    )  # fmt: skip


@cache
def b_lookup(spans: tuple[tuple[int, int], ...], outputs: int, device: torch.device) -> Tensor:
    """int32 [2, outputs]: for each output column, the index of its span (or -1), and its row of b."""
    span = torch.full((outputs,), -1)
    for index, (start, stop) in enumerate(spans):
        span[start:stop] = index
    return torch.stack([span, (span >= 0).cumsum(0) - 1]).to(device, torch.int32)


@kernel
def _write_margin(
    augmented: Pointer, a: Pointer, b: Pointer, lookup: Pointer, outputs: Int, inputs: Int, a_rows: Int, scale: Float,
    RANK: tl.constexpr, MARGIN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    stride = (inputs + MARGIN).to(tl.int64)
    extra = tl.arange(0, MARGIN)
    if tl.program_id(0) < tl.cdiv(outputs, BLOCK):
        rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
        span = tl.load(lookup + rows, rows < outputs, -1)
        b_row = tl.load(lookup + outputs + rows, rows < outputs, 0)
        b_tile = tl.load(b + b_row * RANK + extra[None, :] % RANK, extra[None, :] // RANK == span, 0.0)
        tl.store(augmented + rows * stride + inputs + extra[None, :], b_tile * scale, rows < outputs)
    else:
        columns = (tl.program_id(0) - tl.cdiv(outputs, BLOCK)) * BLOCK + tl.arange(0, BLOCK)[None, :]
        a_tile = tl.load(a + extra[:, None] * inputs + columns, (extra[:, None] < a_rows) & (columns < inputs), 0.0)
        tl.store(augmented + (outputs + extra[:, None]) * stride + columns, a_tile, columns < inputs)


def add_b_term(yu: Tensor, scaled_b: Tensor, bias: Tensor | None) -> Tensor:
    """y + u scaled_b^T + bias, from [y u]."""
    (outputs, margin), out = scaled_b.shape, yu.new_empty(len(yu), len(scaled_b))
    launch(
        _add_b_term, (cdiv(outputs, 64), cdiv(len(yu), 32)), yu, scaled_b, bias, out, len(yu), outputs,
        scaled_b.stride(0), MARGIN=margin, BLOCK_M=32, BLOCK_N=64,
    )  # fmt: skip
    return out


@kernel
def _add_b_term(
    yu: Pointer, b: Rows, bias: Pointer, out: Pointer, tokens: Int, outputs: Int, b_stride: Int,
    MARGIN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr = False,
) -> None:  # fmt: skip
    rows, ranks = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, MARGIN)
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    b_tile = tl.load(b + columns.to(tl.int64) * b_stride + ranks[:, None], columns < outputs, 0.0)
    wait_for_inputs(PDL)
    own, mask = yu + rows * (outputs + MARGIN), (rows < tokens) & (columns < outputs)
    y = tl.load(own + columns, mask, 0.0) + tl.dot(tl.load(own + outputs + ranks[None, :], rows < tokens, 0.0), b_tile)
    if bias is not None:
        y += tl.load(bias + columns, columns < outputs, 0.0)
    tl.store(out + rows * outputs + columns, y, mask)


def add_b_gradient(adapter: Any, dy: Tensor, u: Tensor) -> Tensor:
    """dB += s dy^T u. Returns du = s dy B, in fp32 and as wide as u: one read of dy serves both matmuls."""
    du = torch.zeros_like(u, dtype=torch.float32)
    _launch(adapter.b.grad, dy, u, adapter.spans, adapter.scale, adapter.b, du)
    return du


def add_a_gradient(adapter: Any, x: Tensor, du: Tensor) -> None:
    """dA += du^T drop(x)."""
    _launch(adapter.a.grad.T, x, du, ((0, x.shape[1]),), dropout=adapter.dropout)


def _launch(
    gradient: Tensor, wide: Tensor, thin: Tensor, spans: tuple[tuple[int, int], ...], scale: float = 1.0,
    b: Tensor | None = None, du: Tensor | None = None, dropout: Dropout | None = None,
) -> None:  # fmt: skip
    wide, tokens, rank = contiguous_rows(wide), len(wide), gradient.shape[1]
    block_r = min(dot_block(rank), 128)
    columns, step, warps, stages, programs = _tiles(block_r, b is not None, dropout is not None)
    column_tiles, rank_tiles = sum(cdiv(stop - start, columns) for start, stop in spans), cdiv(rank, block_r)
    # Split-K over the tokens, just enough to fill the GPU: each split atomically adds a whole tile to `gradient`.
    tiles = column_tiles * rank_tiles
    if programs // tiles * tiles < 0.7 * programs:  # so few would leave too many SMs idle
        programs *= 2
    splits = min(max(programs // tiles, 1), cdiv(tokens, 2 * step))
    launch(
        _lora_gradient, (column_tiles, splits, rank_tiles), gradient, wide, thin, b, du,
        *(dropout.arguments if dropout else (None, 0.0)), tokens, scale, *gradient.stride(), wide.stride(0),
        thin.stride(0), 0 if du is None else du.stride(0), SPANS=sum(spans, ()), RANK=rank, BLOCK_R=block_r,
        COLUMNS=columns, STEP=step, num_warps=warps, num_stages=stages,
    )  # fmt: skip


def _tiles(block_r: int, two_matmuls: bool, with_dropout: bool) -> tuple[int, int, int, int, int]:
    """A tile's columns and tokens, num_warps, num_stages, and the number of programs to aim for."""
    if not hopper():
        return 128, 32, 4, 3, 256
    if with_dropout:
        return 128, 32, 4, 4, 396
    return (256, 64, 4, 3, 132) if two_matmuls and block_r <= 32 else (128, 64, 4, 4, 132)


@kernel
def _lora_gradient(
    gradient: Strided, wide: Rows, thin: Rows, b: Pointer, du: Rows, rng: Pointer, site: Float, tokens: Int,
    scale: Float, column_stride: Int, rank_stride: Int, wide_stride: Int, thin_stride: Int, du_stride: Int,
    SPANS: tl.constexpr, RANK: tl.constexpr, BLOCK_R: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """gradient += scale * drop(wide)^T thin, and any du += scale * wide b.

    `wide` is [tokens, width], and reading it is what takes time. Each of its spans has RANK columns of thin and du.
    """
    span, first, width, first_row, tile = 0, SPANS[0], SPANS[1] - SPANS[0], 0, tl.program_id(0)
    for i in tl.static_range(1, len(SPANS) // 2):
        if tile >= tl.cdiv(width, COLUMNS):
            tile, first_row = tile - tl.cdiv(width, COLUMNS), first_row + width
            span, first, width = i, SPANS[2 * i], SPANS[2 * i + 1] - SPANS[2 * i]
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    ranks = (tl.program_id(2) * BLOCK_R if RANK > BLOCK_R else 0) + tl.arange(0, BLOCK_R)[None, :]
    mask, own = (columns[:, None] < width) & (ranks < RANK), first_row + columns[:, None]
    if rng is not None:
        seed, threshold, dropout_scale = read_rng(rng, site)
        scale *= dropout_scale
    if b is not None:
        b_tile = (tl.load(b + own * RANK + ranks, mask, 0.0) * scale).to(wide.dtype.element_ty)
    acc = tl.zeros([COLUMNS, BLOCK_R], tl.float32)
    for start in range(tl.program_id(1) * STEP, tokens, tl.num_programs(1) * STEP):
        rows = (start + tl.arange(0, STEP)[:, None]).to(tl.int64)
        inside = (rows < tokens) & (ranks < RANK)
        pointers = wide + rows * wide_stride + first + columns[None, :]
        w = tl.load(pointers, (rows < tokens) & (columns[None, :] < width), 0.0)
        t = tl.load(thin + rows * thin_stride + span * RANK + ranks, inside, 0.0)
        w_t = tl.trans(w)
        if rng is not None:
            w_t = tl.where(keep_mask(start + tl.arange(0, STEP)[None, :], columns[:, None], seed, threshold), w_t, 0.0)
        acc = tl.dot(w_t, t, acc)
        if b is not None:
            tl.atomic_add(du + rows * du_stride + span * RANK + ranks, tl.dot(w, b_tile), inside, "relaxed")
    tl.atomic_add(gradient + own * column_stride + ranks * rank_stride, acc * scale, mask, "relaxed")
