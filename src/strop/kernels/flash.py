"""Triton kernels for attention.py: FlashAttention, with the layout read from VRAM.

A program skips the tiles that it cannot see, and masks only those that it sees in part. A tile of queries walks up the
tree and a tile of keys walks down it, path by path. Within a path, what each of them sees is one range. With
p = softmax(s), s = scale * q k^T:

    delta = rowsum(do * o)      ds = p * (do v^T - delta)      dv = p^T do      dq = scale ds k      dk = scale ds^T q

dq and (dk, dv) each come from a kernel that recomputes p, so that neither needs atomic adds. A sink is where the
running sum starts, so it is part of the log-sum, and d sink = -sum(p_sink * delta).
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from strop.kernels.dense_attention import dense_backward, dense_forward, dense_rows
from strop.kernels.jit import Float, Int, Pointer, Rows, Tile, kernel, tl
from strop.kernels.launch import cdiv, dot_block, hopper, launch, next_power_of_2, round_up
from strop.kernels.layout import NO_WINDOW, Layout
from strop.kernels.padded import padded_empty

# By head_dim, for the forward, dq and (dk, dv) kernels: BLOCK (tokens per program), STEP (tokens per loop iteration),
# num_warps, num_stages and any limit on registers, for occupancy.
# Where the registers cannot hold both dk and dv, a fourth entry gives dv its own launch.
_HOPPER_TILES: dict[int, tuple[tuple[int, ...], ...]] = {
    64: ((64, 64, 4, 2, 128), (64, 32, 4, 3, 128), (64, 64, 4, 3)),
    128: ((64, 64, 4, 3), (64, 32, 4, 3), (64, 32, 4, 3)),
    256: ((128, 64, 8, 2), (128, 32, 8, 3), (128, 32, 8, 3), (128, 64, 8, 2)),
}
_SMALL_TILES: dict[int, tuple[tuple[int, ...], ...]] = {
    64: ((128, 64, 4, 3), (64, 64, 4, 2), (64, 32, 4, 3)),
    128: ((64, 64, 4, 2), (64, 32, 4, 2), (64, 32, 4, 2)),
    256: ((64, 32, 4, 2), (32, 32, 4, 1), (32, 32, 8, 1)),
}
_MIN_KV_HEADS = 4  # fewer would not fill the GPU, so the backward pass then splits each one's query heads over programs
_MAX_SPLITS = 8
_MAX_STEP = 64
MAX_HEAD_DIM = max(_SMALL_TILES)
# The first keys that dense_attention.py takes, and the token from which on; the window; and scale / ln 2, for exp2.
_Scalars = tuple[int | None, int | None, int, float]


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, window: int, scale: float, sinks: Tensor | None = None
) -> Tensor:
    v = v if v[:1].is_contiguous() else v.contiguous()  # its tokens may have any stride
    return _Flash.apply(q.contiguous(), k.contiguous(), v, layout, window, scale, sinks)


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: Layout, window: int, scale: float, sinks: Tensor | None
    ) -> Tensor:
        tokens, heads, head_dim = q.shape
        out, lse = padded_empty(q, heads * head_dim), _statistics(q)
        dense: tuple[Any, Any] = None, None
        if layout.dense is not None and window == NO_WINDOW and head_dim in (64, 128) and sinks is None:
            past, rows = layout.dense, dense_rows(tokens, len(k), layout.dense)
            ctx.dense = rows, scale, dense_forward(q, k[:past], v[:past], rows, scale, out, lse)
            dense = past, len(k) - tokens + rows.start
        ctx.layout, ctx.scalars = layout, (*dense, window, scale / math.log(2))
        _launch(_flash_forward, 0, heads, layout, ctx.scalars, q, k, v, lse, sinks, out, out.stride(0))
        ctx.save_for_backward(q, k, v, lse, out, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, lse, out, sinks), layout, do = ctx.saved_tensors, ctx.layout, do.contiguous()
        heads, (keys, kv_heads, head_dim) = q.shape[1], k.shape
        # The keys of a shared prefix have far more queries than the others, and would keep the GPU waiting.
        uneven = layout.may_branch and heads // kv_heads > 2
        splits = math.gcd(heads // kv_heads, _MAX_SPLITS if uneven else max(_MIN_KV_HEADS // kv_heads, 1))
        dq, deltas, both = torch.empty_like(q), _statistics(q), k.new_empty(2, keys, kv_heads, splits, head_dim)
        _launch(_flash_dq, 1, heads, layout, ctx.scalars, q, k, v, lse, out, out.stride(0), do, deltas, dq, _MAX_STEP)
        outputs = [(both[0], None), (None, both[1])] if len(_tiles(head_dim)) == 4 else [(both[0], both[1])]
        for index, pair in enumerate(outputs, 2):
            arguments = q, k, v, lse, do, deltas, *pair, splits, keys
            _launch(_flash_dkdv, index, kv_heads * splits, layout, ctx.scalars, *arguments)
        dk, dv = both.sum(3) if splits > 1 else both[:, :, :, 0]
        if past := ctx.scalars[0]:
            dense_backward((do, q, k[:past], v[:past], out, lse), (dq, dk[:past], dv[:past]), *ctx.dense)
        d_sinks = None
        if ctx.needs_input_grad[6]:
            d_sinks = -((sinks[:, None].float() / math.log(2) - lse).exp2() * deltas).sum(1)
        return dq, dk, dv, None, None, None, d_sinks


def _statistics(q: Tensor) -> Tensor:
    """Empty fp32 [heads, queries], with room after each row: `_flash_dkdv` is a fifth faster on whole aligned tiles."""
    return q.new_empty(q.shape[1], round_up(len(q), 16) + _MAX_STEP, dtype=torch.float32)[:, : len(q)]


def _tiles(head_dim: int) -> tuple[tuple[int, ...], ...]:
    return (_HOPPER_TILES if hopper() else _SMALL_TILES)[max(next_power_of_2(head_dim), 64)]


def _launch(
    function: Any, index: int, heads: int, layout: Layout, scalars: _Scalars, q: Tensor, k: Tensor, v: Tensor,
    lse: Tensor, *arguments: Any,
) -> None:  # fmt: skip
    (tokens, q_heads, head_dim), table = q.shape, layout.table
    block, step, warps, stages, *registers = _tiles(head_dim)[index]
    by_keys, queries = function is _flash_dkdv, layout.queries
    launch(
        function, (heads, cdiv(len(k) if by_keys else tokens, block)), q, k, v, v.stride(0), lse, lse.stride(0),
        *arguments, queries and (queries.ranks if by_keys else queries.indices), table, table.stride(0), tokens,
        *scalars, HEADS=q_heads, KV_HEADS=k.shape[1], HEAD_DIM=head_dim, BLOCK_D=dot_block(head_dim), BLOCK=block,
        STEP=step, TWO_WAY=layout.two_way(scalars[2]), num_warps=warps, num_stages=stages,
        maxnreg=next(iter(registers), None),
    )  # fmt: skip


@kernel
def _pointers(
    x: Pointer, start: Int, head: Int, stride: Int, tokens: Int,
    ROWS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
) -> Tile:  # fmt: skip
    """Pointers to one head's tile from token `start` on, and their mask."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_D)[None, :]
    base = x + tl.cast(start, tl.int64) * stride + head * HEAD_DIM
    return base + (rows * stride + columns), (start + rows < tokens) & (columns < HEAD_DIM)


@kernel
def _load(
    x: Pointer, start: Int, head: Int, stride: Int, tokens: Int,
    ROWS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
) -> Tile:  # fmt: skip
    pointers, mask = _pointers(x, start, head, stride, tokens, ROWS, HEAD_DIM, BLOCK_D)
    return tl.load(pointers, mask, 0.0)


@kernel
def _store(
    x: Pointer, tile: Tile, start: Int, head: Int, stride: Int, tokens: Int,
    ROWS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    pointers, mask = _pointers(x, start, head, stride, tokens, ROWS, HEAD_DIM, BLOCK_D)
    tl.store(pointers, tile, mask)


@kernel
def _looked_up(table: Pointer, index: Tile) -> Tile:
    """Without a table, an index stands for itself."""
    if table is not None:
        index = tl.load(table + index)
    return index


@kernel
def _next_path(table: Rows, stride: Int, ancestors: Tile, positions: Tile, floors: Tile, window: Int) -> Tile:
    """Each query has come up to one of its `ancestors`. Of the last path that any is in: the first and the last key
    that each sees there, with the last at -1 if there is none. And the ancestors that come after that path."""
    token = tl.max(ancestors)
    start, offset = tl.load(table + token), token - tl.load(table + 2 * stride + token)
    inside = ancestors >= start
    firsts = tl.where(inside, tl.maximum(tl.maximum(start, floors), offset + positions - window + 1), token + 1)
    return firsts, tl.where(inside, ancestors, -1), tl.where(inside, tl.load(table + 3 * stride + token), ancestors)


@kernel
def _flash_forward(
    q_in: Pointer, k_in: Pointer, v_in: Rows, v_stride: Int, logsumexp: Rows, lse_stride: Int, sinks: Pointer,
    out: Rows, out_stride: Int, indices: Pointer, table: Rows, stride: Int, tokens: Int, dense_keys: Int,
    dense_from: Int, window: Int, scale: Float, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr, TWO_WAY: tl.constexpr,
) -> None:  # fmt: skip
    head, begin = tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK  # longest rows first
    q = _load(q_in, begin, head, HEADS * HEAD_DIM, tokens, BLOCK, HEAD_DIM, BLOCK_D)
    ancestors = _looked_up(indices, tl.minimum(begin + tl.arange(0, BLOCK), tokens - 1))
    positions = tl.load(table + 2 * stride + ancestors)
    if TWO_WAY:
        ancestors = tl.load(table + 6 * stride + ancestors)
    floors = 0 if dense_keys is None else tl.where(ancestors >= dense_from, dense_keys, 0)
    row_max, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    o, rows = tl.zeros([BLOCK, BLOCK_D], tl.float32), begin + tl.arange(0, BLOCK)
    if sinks is not None:
        row_max, total = total + tl.load(sinks + head).to(tl.float32) * 1.4426950408889634, total + 1
    if dense_keys is not None:
        begun = (floors > 0) & (rows < tokens)
        pointers, inside = _pointers(out, begin, head, out_stride, tokens, BLOCK, HEAD_DIM, BLOCK_D)
        o = tl.load(pointers, inside & begun[:, None], 0.0).to(tl.float32)
        row_max, total = tl.load(logsumexp + head * lse_stride + rows, begun, -1e30), begun.to(tl.float32)
    while tl.max(ancestors) >= 0:
        firsts, lasts, ancestors = _next_path(table, stride, ancestors, positions, floors, window)
        max_first, min_last, stop = tl.max(firsts), tl.min(lasts), tl.max(lasts) + 1
        for start in range(tl.min(firsts), stop, STEP):
            k = _load(k_in, start, head // (HEADS // KV_HEADS), KV_HEADS * HEAD_DIM, stop, STEP, HEAD_DIM, BLOCK_D)
            v = _load(v_in, start, head // (HEADS // KV_HEADS), v_stride, stop, STEP, HEAD_DIM, BLOCK_D)
            s = tl.dot(q, tl.trans(k))
            if (start < max_first) | (start + STEP - 1 > min_last):
                keys = start + tl.arange(0, STEP)[None, :]
                s = tl.where((keys >= firsts[:, None]) & (keys <= lasts[:, None]), s, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(s, 1) * scale)
            p, rescale = tl.exp2(s * scale - new_max[:, None]), tl.exp2(row_max - new_max)
            total = total * rescale + tl.sum(p, 1)
            o = tl.dot(p.to(v.dtype), v, o * rescale[:, None])
            row_max = new_max
    _store(out, o / total[:, None], begin, head, out_stride, tokens, BLOCK, HEAD_DIM, BLOCK_D)
    tl.store(logsumexp + head * lse_stride + rows, row_max + tl.log2(total), rows < tokens)


@kernel
def _flash_dq(
    q_in: Pointer, k_in: Pointer, v_in: Rows, v_stride: Int, logsumexp: Rows, lse_stride: Int, out: Rows,
    out_stride: Int, do_in: Pointer, deltas: Rows, dq_out: Pointer, PAST: tl.constexpr, indices: Pointer, table: Rows,
    stride: Int, tokens: Int, dense_keys: Int, dense_from: Int, window: Int, scale: Float, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
    TWO_WAY: tl.constexpr,
) -> None:  # fmt: skip
    head, begin = tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK
    rows = begin + tl.arange(0, BLOCK)
    q = _load(q_in, begin, head, HEADS * HEAD_DIM, tokens, BLOCK, HEAD_DIM, BLOCK_D)
    do = _load(do_in, begin, head, HEADS * HEAD_DIM, tokens, BLOCK, HEAD_DIM, BLOCK_D)
    o = _load(out, begin, head, out_stride, tokens, BLOCK, HEAD_DIM, BLOCK_D)
    lse = tl.load(logsumexp + head * lse_stride + tl.minimum(rows, tokens - 1))
    ancestors = _looked_up(indices, tl.minimum(begin + tl.arange(0, BLOCK), tokens - 1))
    positions = tl.load(table + 2 * stride + ancestors)
    if TWO_WAY:
        ancestors = tl.load(table + 6 * stride + ancestors)
    floors = 0 if dense_keys is None else tl.where(ancestors >= dense_from, dense_keys, 0)
    delta = tl.sum(do.to(tl.float32) * o.to(tl.float32), 1)
    tl.store(deltas + head * lse_stride + rows, delta, rows < tokens)
    if begin + BLOCK >= tokens:  # what is read past the last query is multiplied by 0, so it must be finite
        tl.store(deltas + head * lse_stride + tokens + tl.arange(0, PAST), 0.0)
    dq = tl.zeros([BLOCK, BLOCK_D], tl.float32)
    while tl.max(ancestors) >= 0:
        firsts, lasts, ancestors = _next_path(table, stride, ancestors, positions, floors, window)
        max_first, min_last, stop = tl.max(firsts), tl.min(lasts), tl.max(lasts) + 1
        for start in range(tl.min(firsts), stop, STEP):
            k = _load(k_in, start, head // (HEADS // KV_HEADS), KV_HEADS * HEAD_DIM, stop, STEP, HEAD_DIM, BLOCK_D)
            v = _load(v_in, start, head // (HEADS // KV_HEADS), v_stride, stop, STEP, HEAD_DIM, BLOCK_D)
            s, dp = tl.dot(q, tl.trans(k)), tl.dot(do, tl.trans(v))
            p = tl.exp2(s * scale - lse[:, None])
            if (start < max_first) | (start + STEP - 1 > min_last):
                keys = start + tl.arange(0, STEP)[None, :]
                p = tl.where((keys >= firsts[:, None]) & (keys <= lasts[:, None]), p, 0.0)
            dq = tl.dot((p * (dp - delta[:, None])).to(k.dtype), k, dq)
    # `scale` was divided by ln 2 for exp2, which is undone here.
    _store(dq_out, dq * (scale * 0.6931471805599453), begin, head, HEADS * HEAD_DIM, tokens, BLOCK, HEAD_DIM, BLOCK_D)


@kernel
def _flash_dkdv(
    q_in: Pointer, k_in: Pointer, v_in: Rows, v_stride: Int, logsumexp: Rows, lse_stride: Int, do_in: Pointer,
    deltas: Rows, dk_out: Pointer, dv_out: Pointer, SPLITS: tl.constexpr, key_count: Int, ranks: Pointer, table: Rows,
    stride: Int, tokens: Int, dense_keys: Int, dense_from: Int, window: Int, scale: Float, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
    TWO_WAY: tl.constexpr,
) -> None:  # fmt: skip
    split, kv_head, begin = tl.program_id(0), tl.program_id(0) // SPLITS, tl.program_id(1) * BLOCK
    k = _load(k_in, begin, kv_head, KV_HEADS * HEAD_DIM, key_count, BLOCK, HEAD_DIM, BLOCK_D)
    v = _load(v_in, begin, kv_head, v_stride, key_count, BLOCK, HEAD_DIM, BLOCK_D)
    keys = tl.minimum(begin + tl.arange(0, BLOCK), key_count - 1)
    ends, positions = tl.load(table + stride + keys), tl.load(table + 2 * stride + keys)
    if dense_keys is not None:
        ends = tl.where(keys < dense_keys, tl.minimum(ends, dense_from), ends)
    max_end, beyond_window = tl.max(ends), tl.max(positions) + window
    dk, dv = tl.zeros([BLOCK, BLOCK_D], tl.float32), tl.zeros([BLOCK, BLOCK_D], tl.float32)
    group: tl.constexpr = HEADS // KV_HEADS // SPLITS
    token, seen_from = begin, keys
    if TWO_WAY:
        seen_from = tl.load(table + 5 * stride + keys)
        token = tl.load(table + 5 * stride + begin, begin < max_end, begin)
    while token < max_end:
        # Without a window, the whole subtree is one range of queries.
        path_end = tl.where(window < 2**30, tl.load(table + 4 * stride + token), max_end)
        out_of_window = token - tl.load(table + 2 * stride + token) + positions + window
        stops = tl.where(keys < path_end, tl.minimum(tl.minimum(ends, path_end), out_of_window), token)
        firsts, stops = _looked_up(ranks, tl.maximum(seen_from, token)), _looked_up(ranks, tl.maximum(stops, token))
        max_first, min_stop, stop = tl.max(firsts), tl.min(stops), tl.max(stops)
        first = _looked_up(ranks, token) // 4 * 4
        for iteration in range(tl.cdiv(stop - first, STEP) * group):
            start, head = first + iteration // group * STEP, split * group + iteration % group
            rows = start + tl.arange(0, STEP)
            q = _load(q_in, start, head, HEADS * HEAD_DIM, stop, STEP, HEAD_DIM, BLOCK_D)
            do = _load(do_in, start, head, HEADS * HEAD_DIM, stop, STEP, HEAD_DIM, BLOCK_D)
            lse = tl.load(logsumexp + head * lse_stride + start + tl.arange(0, STEP))
            delta = tl.load(deltas + head * lse_stride + start + tl.arange(0, STEP))
            s, dp = tl.dot(k, tl.trans(q)), tl.dot(v, tl.trans(do))
            p = tl.exp2(s * scale - lse[None, :])
            if (start < max_first) | (start + STEP > min_stop):
                p = tl.where((rows[None, :] >= firsts[:, None]) & (rows[None, :] < stops[:, None]), p, 0.0)
            if dv_out is not None:
                dv = tl.dot(p.to(do.dtype), do, dv)
            if dk_out is not None:  # else the compiler removes dp, and the loads of v and delta
                dk = tl.dot((p * (dp - delta[None, :])).to(q.dtype), q, dk)
        token = path_end
        while tl.load(table + 2 * stride + token, token < max_end, 0) >= beyond_window:
            token = tl.load(table + 4 * stride + token)
    if dk_out is not None:
        dk *= scale * 0.6931471805599453
        _store(dk_out, dk, begin, split, KV_HEADS * SPLITS * HEAD_DIM, key_count, BLOCK, HEAD_DIM, BLOCK_D)
    if dv_out is not None:
        _store(dv_out, dv, begin, split, KV_HEADS * SPLITS * HEAD_DIM, key_count, BLOCK, HEAD_DIM, BLOCK_D)
