"""Matmuls in which each row has its own expert's matrix. The rows are sorted by expert.

    y[row] = x[row] W[e]^T + s u[row] B[e]^T + bias[e]          gradient[e] += s sum over e's rows of p[row]^T q[row]

An operand may be `gathered`: it then has a row for each token, which is read in place for each of the token's experts.
The Triton forms read the experts' bounds from VRAM, so one CUDA graph serves any routing, and no token is dropped.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from strop.kernels.fourbit import SCALE_BLOCK, Packed, four_bit_tile, stored_as
from strop.kernels.jit import Float, Int, Pointer, Rows, Strided, Tile, kernel, tl
from strop.kernels.launch import (
    cdiv,
    contiguous_rows,
    dot_block,
    hopper,
    launch,
    next_power_of_2,
    use_triton,
    use_triton_dot,
)
from strop.kernels.trainable import add_matmul

# BLOCK_M (rows), BLOCK_N (outputs), BLOCK_K (inputs), num_warps and num_stages.
_HOPPER_TILE, _SMALL_TILE, _FEW_ROWS_TILE = (128, 128, 64, 8, 4), (128, 128, 32, 8, 3), (16, 32, 256, 4, 3)


@dataclass(frozen=True)
class Routing:
    """A row for each token and each of its experts."""

    order: Tensor  # each row's place among the flattened [tokens, top_k]
    tokens: Tensor  # int32: each row's token
    rows: Tensor  # int32 [tokens, top_k]: the inverse of `order`
    bounds: Tensor  # int32 [experts + 1]: where each expert's rows start
    few: bool = False  # whether reading the weights is all that takes time

    @staticmethod
    def of(chosen: Tensor, experts: int, few: bool = False) -> Routing:
        ordered, order = chosen.flatten().to(torch.int16).sort(stable=True)
        bounds = torch.searchsorted(ordered, torch.arange(experts + 1, dtype=torch.int16, device=chosen.device))
        places = torch.arange(len(order), dtype=torch.int32, device=chosen.device)
        rows = torch.empty_like(places).scatter_(0, order, places).view_as(chosen)
        return Routing(order, (order // chosen.shape[1]).int(), rows, bounds.int(), few)

    def spans(self, experts: range) -> Iterator[tuple[int, slice]]:
        """For the plain forms: those of the experts that have rows, counted from the first, each with its rows."""
        bounds = pairwise(self._on_host[experts.start : experts.stop + 1])
        return ((index, slice(start, stop)) for index, (start, stop) in enumerate(bounds) if stop > start)

    @cached_property
    def _on_host(self) -> list[int]:
        return self.bounds.tolist()


class Operand(NamedTuple):
    values: Tensor
    gathered: bool = False

    def rows(self, routing: Routing, span: slice) -> Tensor:
        return self.values[routing.tokens[span]] if self.gathered else self.values[span]

    def arguments(self, routing: Routing) -> tuple[Tensor, int, Tensor | None]:
        values = contiguous_rows(self.values)
        return values, values.stride(0), routing.tokens if self.gathered else None


def grouped_matmul(
    x: Operand, weights: Tensor | Packed, routing: Routing, experts: range, out: Tensor,
    lora: tuple[Tensor, Tensor, float] | None = None, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Fill these experts' rows of `out`. `lora` is u, B and s.

    `weights` are theirs alone, as [experts, outputs, inputs] with any strides, or for the kernel also in four bits.
    """
    u, b, scale = (lora[0], lora[1][experts.start :], lora[2]) if lora else (None, None, 0.0)
    bias = None if bias is None else bias[experts.start :]
    if not use_triton_dot():
        assert isinstance(weights, Tensor)
        for index, span in routing.spans(experts):
            y = torch.nn.functional.linear(
                x.rows(routing, span), weights[index].to(out.dtype), None if bias is None else bias[index]
            )
            out[span] = y if u is None or b is None else y.addmm_(u[span], b[index].T.to(out.dtype), alpha=scale)
        return out
    (rows, outputs), inputs = out.shape, x.values.shape[1]
    many = _HOPPER_TILE if hopper() else _SMALL_TILE
    block_m, block_n, block_k, warps, stages = _FEW_ROWS_TILE if routing.few else many
    if outputs < block_n:
        block_m, block_n, warps = min(block_m, 64), dot_block(outputs), 4
    stored: tuple[Any, ...] = (weights, *[None] * 5)
    group, strides = None, (0, 0, 0)
    if isinstance(weights, Packed):
        stored, group = stored_as(weights), weights.group
    else:
        strides = weights.stride()  # type: ignore[assignment]
    rank, grid = 0 if u is None else u.shape[1], cdiv(outputs, block_n) * min(rows // block_m + len(experts), rows)
    launch(
        _matmul, (grid,), *x.arguments(routing), *stored, *strides, out, bias, u, b,
        *((0, 0, 0) if b is None else b.stride()), scale, routing.bounds[experts.start :], len(experts),
        INPUTS=inputs, OUTPUTS=outputs, GROUP=group, SCALE_BLOCK=SCALE_BLOCK, RANK=rank,
        BLOCK_R=min(dot_block(rank), 64), BLOCK_E=next_power_of_2(len(routing.bounds) - 1),
        BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=block_k, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


def add_outer(gradient: Tensor, p: Operand, q: Operand, routing: Routing, scale: float = 1.0) -> None:
    """`gradient` is fp32 [experts, p's width, q's width], with any strides."""
    experts, height, width = gradient.shape
    if not use_triton_dot():
        for index, span in routing.spans(range(experts)):
            add_matmul(part := gradient.new_zeros(height, width), p.rows(routing, span).T, q.rows(routing, span))
            gradient[index].add_(part, alpha=scale)
        return
    block_p, block_q = (min(dot_block(size), 128) for size in (height, width))
    launch(
        _outer, (cdiv(height, block_p) * cdiv(width, block_q), experts), gradient, *gradient.stride(),
        *p.arguments(routing), *q.arguments(routing), routing.bounds, scale, HEIGHT=height, WIDTH=width,
        BLOCK_P=block_p, BLOCK_Q=block_q, STEP=64 if hopper() else 32, num_warps=8 if block_q > 64 else 4, num_stages=3,
    )  # fmt: skip


def sum_by_token(x: Tensor, routing: Routing) -> Tensor:
    """Of each token's rows."""
    if not use_triton():
        return x[routing.rows].sum(1)
    (tokens, top_k), width = routing.rows.shape, x.shape[1]
    out = x.new_empty(tokens, width)
    launch(_sum_by_token, (tokens, cdiv(width, 1024)), x, routing.rows, out, TOP_K=top_k, WIDTH=width, BLOCK=1024)
    return out


@kernel
def _row_pointers(x: Rows, stride: Int, gather: Pointer, rows: Tile) -> Tile:
    if gather is not None:
        rows = tl.load(gather + rows)
    return x + rows.to(tl.int64)[:, None] * stride


@kernel
def _matmul(
    x_in: Rows, x_stride: Int, gather: Pointer, weights: Strided, codebook: Pointer, scales: Pointer, table: Pointer,
    block_scales: Pointer, offset: Pointer, w_expert: Int, w_output: Int, w_input: Int, y_out: Pointer, bias: Pointer,
    u_in: Pointer, b_in: Strided, b_expert: Int, b_output: Int, b_rank: Int, lora_scale: Float, bounds: Pointer,
    experts: Int, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr, SCALE_BLOCK: tl.constexpr,
    RANK: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """The grid covers the most tiles that any routing can need. Rows past an expert's last repeat that one."""
    tile, column_tile = tl.program_id(0) // tl.cdiv(OUTPUTS, BLOCK_N), tl.program_id(0) % tl.cdiv(OUTPUTS, BLOCK_N)
    every = tl.arange(0, BLOCK_E)
    tiles = tl.cdiv(
        tl.load(bounds + every + 1, every < experts, 0) - tl.load(bounds + every, every < experts, 0), BLOCK_M
    )
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    if expert < experts:
        first, stop = tl.load(bounds + expert), tl.load(bounds + expert + 1)
        m = first + (tile - tl.sum(tl.where(before, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
        n, rows = column_tile * BLOCK_N + tl.arange(0, BLOCK_N), tl.minimum(m, stop - 1)
        xs, is_output = _row_pointers(x_in, x_stride, gather, rows), n[None, :] < OUTPUTS
        y = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in range(0, INPUTS, BLOCK_K):
            k = start + tl.arange(0, BLOCK_K)
            x = tl.load(xs + k[None, :], k[None, :] < INPUTS, 0.0)
            if GROUP is None:
                places = k[:, None] * w_input + n[None, :] * w_output
                w = tl.load(weights + expert.to(tl.int64) * w_expert + places, (k[:, None] < INPUTS) & is_output, 0.0)
            else:
                own = expert * OUTPUTS + tl.minimum(n, OUTPUTS - 1)
                w = four_bit_tile(
                    weights, codebook, scales, table, block_scales, offset, own, start, INPUTS, GROUP, SCALE_BLOCK,
                    BLOCK_N, BLOCK_K, True,
                ).trans()  # fmt: skip
            y = tl.dot(x, w.to(x.dtype), y)
        if u_in is not None:
            for start in tl.static_range(0, RANK, BLOCK_R):
                ranks = start + tl.arange(0, BLOCK_R)
                u = tl.load(u_in + rows.to(tl.int64)[:, None] * RANK + ranks[None, :], ranks[None, :] < RANK, 0.0)
                bs = b_in + expert * b_expert + ranks[:, None] * b_rank + n[None, :] * b_output
                b = tl.load(bs, (ranks[:, None] < RANK) & is_output, 0.0).to(tl.float32) * lora_scale
                y = tl.dot(u, b.to(u.dtype), y)
        if bias is not None:
            y += tl.load(bias + expert * OUTPUTS + n[None, :], is_output, 0.0)
        tl.store(y_out + m.to(tl.int64)[:, None] * OUTPUTS + n[None, :], y, (m[:, None] < stop) & is_output)


@kernel
def _outer(
    gradient: Strided, g_expert: Int, g_row: Int, g_column: Int, p_in: Rows, p_stride: Int, p_gather: Pointer,
    q_in: Rows, q_stride: Int, q_gather: Pointer, bounds: Pointer, scale: Float, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_Q: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0) // tl.cdiv(WIDTH, BLOCK_Q) * BLOCK_P + tl.arange(0, BLOCK_P)
    j, expert = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK_Q) * BLOCK_Q + tl.arange(0, BLOCK_Q), tl.program_id(1)
    total, stop = tl.zeros([BLOCK_P, BLOCK_Q], tl.float32), tl.load(bounds + expert + 1)
    for start in range(tl.load(bounds + expert), stop, STEP):
        m = start + tl.arange(0, STEP)
        rows, inside = tl.minimum(m, stop - 1), m[:, None] < stop
        p = tl.load(_row_pointers(p_in, p_stride, p_gather, rows) + i[None, :], inside & (i[None, :] < HEIGHT), 0.0)
        q = tl.load(_row_pointers(q_in, q_stride, q_gather, rows) + j[None, :], inside & (j[None, :] < WIDTH), 0.0)
        total = tl.dot(tl.trans(p), q, total)
    places = gradient + expert.to(tl.int64) * g_expert + i[:, None] * g_row + j[None, :] * g_column
    mask = (i[:, None] < HEIGHT) & (j[None, :] < WIDTH)
    tl.store(places, tl.load(places, mask) + total * scale, mask)


@kernel
def _sum_by_token(
    x: Pointer, rows: Pointer, out: Pointer, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for index in tl.static_range(TOP_K):
        total += tl.load(x + tl.load(rows + token * TOP_K + index).to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)
