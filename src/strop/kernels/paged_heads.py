"""heads.py for generation: one kernel norms and rotates all heads, and writes keys and values into their pages."""

from __future__ import annotations

from torch import Tensor

from strop.kernels.heads import Heads, split_heads
from strop.kernels.jit import Float, Int, Pointer, Rows, kernel, tl
from strop.kernels.launch import contiguous_rows, launch, next_power_of_2, use_triton
from strop.kernels.paged import PAGE, Cache, PagedBatch
from strop.kernels.pdl import wait_for_inputs


def store(k: Tensor, v: Tensor, batch: PagedBatch, cache: Cache) -> None:
    if (key := ("written", cache.window)) not in batch.derived:
        batch.derived[key] = cache.places(batch.slots, batch.positions)
    for pages, x in zip(cache.tensors, (k, v), strict=True):
        pages.flatten(0, 1).index_copy_(0, batch.derived[key], x.to(pages.dtype))


def split_and_store(
    fused: Tensor, kinds: tuple[Heads, ...], rotation: Tensor, eps: float, batch: PagedBatch, cache: Cache
) -> Tensor:
    """The queries. `kinds` are theirs, and then those of any keys and values."""
    kv_heads, head_dim = cache.tensors[0].shape[2:]
    if not use_triton():
        q, *kv = split_heads(fused, kinds, head_dim, rotation, eps)
        if kv:
            store(kv[0], kv[1], batch, cache)
        return q
    fused, (of_q, of_k, of_v) = contiguous_rows(fused), (kinds * 3)[:3]
    q = fused.new_empty(len(fused), of_q.count, head_dim)
    launch(
        _split_and_store, (len(q), sum(kind.count for kind in kinds)), fused, q, *cache.tensors, of_q.norm, of_k.norm,
        of_v.norm, rotation, batch.slots, batch.positions, cache.table, fused.stride(0), cache.table.stride(0), eps,
        HEADS=of_q.count, STEP=of_q.step, KV_HEADS=kv_heads, FIRST_K=of_k.first, FIRST_V=of_v.first, HEAD_DIM=head_dim,
        PAIRS=rotation.shape[1] // 2, HALF=next_power_of_2(head_dim // 2), PAGE=PAGE, num_warps=1,
    )  # fmt: skip
    return q


@kernel
def _head(
    source: Pointer, target: Pointer, norm: Pointer, rotation: Pointer, eps: Float, HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    pair = tl.arange(0, HALF)
    mask = pair < HEAD_DIM // 2
    i1, i2 = tl.where(pair < PAIRS, pair, pair + PAIRS), tl.where(pair < PAIRS, pair + PAIRS, pair + HEAD_DIM // 2)
    x1, x2 = tl.load(source + i1, mask, 0.0).to(tl.float32), tl.load(source + i2, mask, 0.0).to(tl.float32)
    if norm is not None:
        rstd = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2) / HEAD_DIM + eps)
        x1, x2 = x1 * rstd * tl.load(norm + i1, mask, 0.0), x2 * rstd * tl.load(norm + i2, mask, 0.0)
    if rotation is not None:
        cos, sin = tl.load(rotation + pair, pair < PAIRS, 1.0), tl.load(rotation + PAIRS + pair, pair < PAIRS, 0.0)
        x1, x2 = x1 * cos - x2 * sin, x2 * cos + x1 * sin
    tl.store(target + i1, x1, mask)
    tl.store(target + i2, x2, mask)


@kernel
def _split_and_store(
    fused: Rows, q: Pointer, keys: Pointer, values: Pointer, q_norm: Pointer, k_norm: Pointer, v_norm: Pointer,
    rotation: Pointer, slots: Pointer, positions: Pointer, table: Pointer, stride: Int, table_stride: Int, eps: Float,
    HEADS: tl.constexpr, STEP: tl.constexpr, KV_HEADS: tl.constexpr, FIRST_K: tl.constexpr, FIRST_V: tl.constexpr,
    HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr, HALF: tl.constexpr, PAGE: tl.constexpr, PDL: tl.constexpr = False,
) -> None:  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, angles = fused + token * stride, rotation + token * (2 * PAIRS)
    position = tl.load(positions + token)
    page = tl.load(table + tl.load(slots + token) * table_stride + position // PAGE).to(tl.int64)
    wait_for_inputs(PDL)
    if head < HEADS:
        own = q + (token * HEADS + head) * HEAD_DIM
        _head(row + head * (STEP * HEAD_DIM), own, q_norm, angles, eps, HEAD_DIM, PAIRS, HALF)
    else:
        kv_head = (head - HEADS) % KV_HEADS
        place = ((page * PAGE + position % PAGE) * KV_HEADS + kv_head) * HEAD_DIM
        if head < HEADS + KV_HEADS:
            _head(row + (FIRST_K + kv_head) * HEAD_DIM, keys + place, k_norm, angles, eps, HEAD_DIM, PAIRS, HALF)
        else:
            _head(row + (FIRST_V + kv_head) * HEAD_DIM, values + place, v_norm, None, eps, HEAD_DIM, PAIRS, HALF)
