"""Attention of new tokens to a paged cache (see paged.py), which already holds their own keys and values.

    out[i] = sum over j of softmax(scale * q[i] . k[j]) v[j]          position[i] - window < j <= position[i]

One program takes all the query heads of a KV head, so each key is read once. In a decode step of few sequences, that
would leave the GPU idle, so the keys are split over programs too, and a second kernel combines their sums. Positions
are read from VRAM, so one CUDA graph serves every step.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from strop.kernels.attention import attend_plain
from strop.kernels.jit import Float, Int, Pointer, Rows, kernel, tl
from strop.kernels.launch import dot_block, launch, next_power_of_2, use_triton_dot
from strop.kernels.layout import NO_WINDOW
from strop.kernels.padded import padded_empty
from strop.kernels.paged import PAGE, Cache, PagedBatch
from strop.kernels.pdl import wait_for_inputs

_GATHERED_TOKENS = 2**16  # whose keys and values the plain form copies at a time
_PROGRAMS, _SPLITS = 512, (16, 4, 1)
# By head_dim: BLOCK_M (queries times their heads) in a prefill, and BLOCK_N (keys).
_TILES = {128: (64, 64), 256: (32, 32), 512: (16, 16)}


def attend_paged(q: Tensor, batch: PagedBatch, cache: Cache, scale: float, sinks: Tensor | None = None) -> Tensor:
    """q is [tokens, heads, head_dim], and the result [tokens, all heads]."""
    if not use_triton_dot():
        return torch.cat(list((_prefill_plain if batch.lengths else _decode_plain)(q, batch, cache, scale, sinks)))
    (tokens, heads, head_dim), kv_heads = q.shape, cache.tensors[0].shape[2]
    group, block_d = heads // kv_heads, dot_block(head_dim)
    block_m, block_n = _TILES[max(block_d, 128)]
    block_m = max(block_m if batch.lengths else 16, next_power_of_2(group))
    tiles, out = batch.tiles(block_m // group), padded_empty(q, heads * head_dim)
    splits = 1 if batch.lengths else next((n for n in _SPLITS if tokens * kv_heads * n <= _PROGRAMS), 1)
    sums = q.new_empty(tokens, heads, splits, head_dim, dtype=torch.float32) if splits > 1 else None
    logsumexp = None if sums is None else sums.new_empty(sums.shape[:3])
    sizes = {"HEADS": heads, "HEAD_DIM": head_dim, "BLOCK_D": block_d, "SPLITS": splits}
    launch(
        _attend, (tokens if tiles is None else len(tiles), kv_heads, splits), q.contiguous(), *cache.tensors, sinks,
        out, sums, logsumexp, tiles, batch.slots, batch.positions, _lasts(batch, cache), cache.table, out.stride(0),
        cache.table.stride(0), cache.window, scale / math.log(2), GROUP=group, BLOCK_M=block_m, BLOCK_N=block_n,
        PAGE=PAGE, num_stages=2, **sizes,
    )  # fmt: skip
    if splits > 1:
        launch(_combine, (tokens, heads), sums, logsumexp, out, out.stride(0), **sizes)
    return out


def _lasts(batch: PagedBatch, cache: Cache) -> Tensor | None:
    return None if cache.window == NO_WINDOW else batch.lasts


def _decode_plain(q: Tensor, batch: PagedBatch, cache: Cache, scale: float, sinks: Tensor | None) -> Iterator[Tensor]:
    width = min(max(batch.stops), cache.window)
    if (key := ("read", cache.window)) not in batch.derived:
        positions = batch.positions[:, None] - torch.arange(width, device=q.device)
        batch.derived[key] = cache.places(batch.slots[:, None], positions.clamp(min=0)), positions[:, None, None] >= 0
    rows, kv_heads = max(_GATHERED_TOKENS // width, 1), cache.tensors[0].shape[2]
    for own_q, places, mask in zip(*(x.split(rows) for x in (q, *batch.derived[key])), strict=True):
        k, v = (x.unflatten(0, places.shape).transpose(1, 2) for x in _gathered(cache, places.flatten()))
        if sinks is not None:  # one more key and value of zeros, whose logit is in the mask
            k, v = (pad(x, (0, 0, 0, 1)) for x in (k, v))
            logits = q.new_zeros(len(own_q), *sinks.view(kv_heads, -1).shape, width).masked_fill_(~mask, -torch.inf)
            mask = torch.cat([logits, sinks.view(kv_heads, -1, 1).expand_as(logits[..., :1])], 3)
        yield scaled_dot_product_attention(own_q.unflatten(1, (kv_heads, -1)), k, v, mask, scale=scale).flatten(1)


def _prefill_plain(q: Tensor, batch: PagedBatch, cache: Cache, scale: float, sinks: Tensor | None) -> Iterator[Tensor]:
    lasts = _lasts(batch, cache)
    runs = (x.split(batch.lengths) for x in (q, batch.slots, batch.positions if lasts is None else lasts))
    for own_q, slots, own_lasts, stop in zip(*runs, batch.stops, strict=True):
        positions = torch.arange(max(stop - len(own_q) - cache.window + 1, 0), stop, device=q.device)
        k, v = _gathered(cache, cache.places(slots[:1], positions))
        mask = None
        if stop > min(len(own_q), cache.window) or lasts is not None:
            mask = (positions <= own_lasts[:, None]) & (positions[-len(own_q) :, None] - positions < cache.window)
        yield attend_plain(own_q, k, v, mask, scale, sinks)


def _gathered(cache: Cache, places: Tensor) -> list[Tensor]:
    return [pages.flatten(0, 1).index_select(0, places) for pages in cache.tensors]


@kernel
def _attend(
    q_in: Pointer, k_in: Pointer, v_in: Pointer, sinks: Pointer, out: Rows, sums: Pointer, logsumexp: Pointer,
    tiles: Pointer, slots: Pointer, positions: Pointer, lasts: Pointer, table: Pointer, out_stride: Int,
    table_stride: Int, window: Int, scale: Float, HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPLITS: tl.constexpr, PAGE: tl.constexpr,
    PDL: tl.constexpr = False,
) -> None:  # fmt: skip
    kv_head, split = tl.program_id(1), tl.program_id(2)
    first = tl.program_id(0) if tiles is None else tl.load(tiles + 2 * tl.program_id(0))
    count = 1 if tiles is None else tl.load(tiles + 2 * tl.program_id(0) + 1)
    rows, columns = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    token, head, inside = (first + rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP, rows < count * GROUP
    q_mask = inside[:, None] & (columns < HEAD_DIM)
    position, pages = tl.load(positions + first), table + tl.load(slots + first) * table_stride
    oldest, own = tl.maximum(position - window + 1, 0), (position + rows // GROUP)[:, None]
    last, end = own, position + count
    if lasts is not None:
        last, end = tl.load(lasts + token, inside, 0)[:, None], tl.load(lasts + first + count - 1) + 1
    share = tl.cdiv(end - oldest, SPLITS * BLOCK_N) * BLOCK_N
    stop = tl.minimum(oldest + (split + 1) * share, end)
    row_max, total = tl.full([BLOCK_M], -1e30, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    if sinks is not None:  # which the first split counts
        row_max = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * 1.4426950408889634, row_max)
        total += (split == 0).to(tl.float32)
    o = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    wait_for_inputs(PDL)
    q = tl.load(q_in + (token * HEADS + head)[:, None] * HEAD_DIM + columns, q_mask, 0.0)
    for start in range(oldest + split * share, stop, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        places = tl.load(pages + keys // PAGE, keys < stop, 0).to(tl.int64) * PAGE + keys % PAGE
        offsets = (places * (HEADS // GROUP) + kv_head)[:, None] * HEAD_DIM + columns
        mask = (keys[:, None] < stop) & (columns < HEAD_DIM)
        k, v = tl.load(k_in + offsets, mask, 0.0), tl.load(v_in + offsets, mask, 0.0)
        seen = (keys[None, :] <= last) & (own - keys[None, :] < window)
        s = tl.where(seen, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(s, 1))
        p, rescale = tl.exp2(s - new_max[:, None]), tl.exp2(row_max - new_max)
        total = total * rescale + tl.sum(p, 1)
        o = tl.dot(p.to(v.dtype), v, o * rescale[:, None])
        row_max = new_max
    total = tl.maximum(total, 1e-30)  # of a split that has no keys
    if sums is None:
        tl.store(out + (token * out_stride + head * HEAD_DIM)[:, None] + columns, o / total[:, None], q_mask)
    else:
        part = (token * HEADS + head) * SPLITS + split
        tl.store(sums + part[:, None] * HEAD_DIM + columns, o / total[:, None], q_mask)
        tl.store(logsumexp + part, row_max + tl.log2(total), inside)


@kernel
def _combine(
    sums: Pointer, logsumexp: Pointer, out: Rows, out_stride: Int, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr = False,
) -> None:  # fmt: skip
    wait_for_inputs(PDL)
    token, head, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_D)
    parts = (token * HEADS + head) * SPLITS + tl.arange(0, SPLITS)
    lse = tl.load(logsumexp + parts)
    weights = tl.exp2(lse - tl.max(lse))
    o = tl.load(sums + parts[:, None] * HEAD_DIM + columns[None, :], columns[None, :] < HEAD_DIM, 0.0)
    result = tl.sum(o * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + token * out_stride + head * HEAD_DIM + columns, result, columns < HEAD_DIM)
