"""4-bit weights, and their dequantisation.

    weight[i] = codebook[index[i]] * scale[i // group]          i runs over the flattened matrix

The scales are floats, or are themselves quantised to 8 bits (bitsandbytes' double quantisation):

    scale[g] = table[code[g]] * block_scale[g // SCALE_BLOCK] + offset
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from strop.kernels.jit import INTERPRETED, Int, Pointer, Rows, Tile, kernel, tl
from strop.kernels.launch import cdiv, launch, use_triton

SCALE_BLOCK = 256


@dataclass(frozen=True)
class QuantizedScales:
    codes: Tensor  # uint8, one per group
    table: Tensor  # fp32, 256 entries
    block_scales: Tensor  # fp32, one for each SCALE_BLOCK groups
    offset: Tensor  # fp32, one value

    def decode(self) -> Tensor:
        blocks = self.block_scales.repeat_interleave(SCALE_BLOCK)[: len(self.codes)]
        return self.table[self.codes.int()] * blocks + self.offset


@dataclass(frozen=True)
class Packed:
    shape: tuple[int, int]
    indices: Tensor  # uint8, two per byte, the first in the high nibble; padded to whole groups
    codebook: Tensor  # fp32, 16 entries
    group: int  # weights per scale
    scales: Tensor | QuantizedScales

    @property
    def nbytes(self) -> int:
        scales = vars(self.scales).values() if isinstance(self.scales, QuantizedScales) else [self.scales]
        return sum(tensor.nbytes for tensor in (self.indices, self.codebook, *scales))


def rows_of(packed: Packed, start: int, stop: int) -> Packed:
    """`start` must begin a group."""
    width, scales = packed.shape[1], packed.scales
    first, last = start * width // packed.group, cdiv(stop * width, packed.group)
    if not isinstance(scales, QuantizedScales):
        scales = scales[first:last]
    else:
        skipped = first % SCALE_BLOCK
        blocks = scales.block_scales[first // SCALE_BLOCK : cdiv(last, SCALE_BLOCK)]
        scales = replace(scales, codes=scales.codes[first - skipped : last], block_scales=blocks)
        scales = scales.decode()[skipped:] if skipped else scales
    indices = packed.indices[first * packed.group // 2 : last * packed.group // 2]
    return replace(packed, shape=(stop - start, width), indices=indices, scales=scales)


def stored_as(packed: Packed) -> tuple[Tensor | None, ...]:
    """A kernel's arguments: words of indices, codebook, scales, and any table, block scales and offset of those."""
    s = packed.scales
    scales = (s.codes, s.table, s.block_scales, s.offset) if isinstance(s, QuantizedScales) else (s, None, None, None)
    return packed.indices.view(torch.int32), packed.codebook, *scales


def dequantize_plain(packed: Packed) -> Tensor:
    """The dequantised matrix, in fp32."""
    scales = packed.scales.decode() if isinstance(packed.scales, QuantizedScales) else packed.scales
    indices = torch.stack([packed.indices >> 4, packed.indices & 15], dim=1)
    groups = packed.codebook[indices.view(-1, packed.group).int()] * scales[:, None]
    return groups.flatten()[: packed.shape[0] * packed.shape[1]].view(packed.shape)


def dequantize(packed: Packed, out: Tensor) -> None:
    """Dequantise into `out`, which may have any row stride."""
    rows, width = packed.shape
    if not use_triton() or width % packed.group:  # the kernel cannot handle a group that straddles two rows
        out.copy_(dequantize_plain(packed))
        return
    groups, tile = rows * width // packed.group, 4096 // packed.group
    launch(
        _dequantize, (cdiv(groups, tile),), *stored_as(packed), out, groups,
        out.stride(0), ROW_GROUPS=width // packed.group, GROUP=packed.group, TILE=tile, SCALE_BLOCK=SCALE_BLOCK,
        enable_fp_fusion=False,  # a fused multiply-add would round the scales differently from bitsandbytes
    )  # fmt: skip


@kernel
def _dequantize(
    words: Pointer, codebook: Pointer, scales: Pointer, table: Pointer, block_scales: Pointer, offset: Pointer,
    out: Rows, groups: Int, stride: Int,
    ROW_GROUPS: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr, SCALE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # A thread turns one 32-bit word of indices into eight weights, which it stores at once.
    word = tl.program_id(0) * (TILE * GROUP // 8) + tl.arange(0, TILE * GROUP // 8)
    group = word // (GROUP // 8)
    mask = group < groups
    indices = tl.load(words + word, mask, 0)
    scale = tl.load(scales + group, mask, 0)
    if table is not None:
        block_scale = tl.load(block_scales + group // SCALE_BLOCK, mask, 0.0)
        scale = tl.load(table + scale.to(tl.int32)) * block_scale + tl.load(offset)
    nibbles = tl.arange(0, 8)[None, :]
    weights = tl.load(codebook + (indices[:, None] >> (nibbles ^ 1) * 4 & 15)) * scale[:, None]
    start = (group // ROW_GROUPS).to(tl.int64) * stride + word % (ROW_GROUPS * GROUP // 8) * 8
    tl.store(out + start[:, None] + nibbles, weights, mask[:, None])


@kernel
def four_bit_tile(
    words: Pointer, codebook: Pointer, scales: Pointer, table: Pointer, block_scales: Pointer, offset: Pointer,
    rows: Tile, start: Int, INPUTS: tl.constexpr, GROUP: tl.constexpr, SCALE_BLOCK: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, FOR_DOT: tl.constexpr,
) -> Tile:  # fmt: skip
    """BLOCK_K weights of each of the rows, from `start` on. Past the last input they are finite."""
    columns = tl.arange(0, BLOCK_K // 8)[None, :]
    word, inside = rows[:, None] * (INPUTS // 8) + start // 8 + columns, columns < (INPUTS - start) // 8
    if not FOR_DOT:  # a thread then takes one word, whose weights meet one 16-byte load of x
        word = tl.multiple_of(word, [1, 1])
    w = tl.load(words + word, inside, 0) if INPUTS % BLOCK_K else tl.load(words + word)
    group = word.to(tl.uint32) // (GROUP // 8)
    if INPUTS % BLOCK_K:
        group = tl.where(inside, group, 0)
    scale = _gather(scales + group, table is not None)
    if table is not None:
        scale = _gather(table + scale, False) * _gather(block_scales + group // SCALE_BLOCK, False) + tl.load(offset)
    # `join` interleaves, so this puts the eight nibbles of a word in order, and leaves them in the thread that read it.
    evens = tl.join(tl.join(w >> 4, w >> 20), tl.join(w >> 12, w >> 28))
    nibbles = tl.join(evens, tl.join(tl.join(w, w >> 16), tl.join(w >> 8, w >> 24)))
    levels = _look_up(codebook, tl.reshape(nibbles, [BLOCK_N, BLOCK_K // 8, 8]))
    return tl.reshape(levels * scale[:, :, None], [BLOCK_N, BLOCK_K])


@kernel
def _gather(pointers: Tile, BYTES: tl.constexpr) -> Tile:
    """Of bytes or fp32. `tl.load` would get a layout of its own, and reach the weights' through shared memory."""
    if INTERPRETED:
        values = tl.load(pointers).to(tl.int32 if BYTES else tl.float32)
    elif BYTES:
        values = tl.inline_asm_elementwise("ld.global.nc.u8 $0, [$1];", "=r,l", [pointers], tl.int32, True, 1)
    else:
        values = tl.inline_asm_elementwise("ld.global.nc.f32 $0, [$1];", "=f,l", [pointers], tl.float32, True, 1)
    return values


@kernel
def _look_up(codebook: Pointer, indices: Tile) -> Tile:
    """By the low four bits. Each lane of a warp holds one entry, which the others fetch with a shuffle."""
    if INTERPRETED:
        levels = tl.load(codebook + (indices & 15))
    else:
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
        entry = _gather(codebook + lane % 16, False)
        shuffle: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        levels = tl.inline_asm_elementwise(shuffle, "=f,f,r", [entry, indices], tl.float32, True, 1)
    return levels
