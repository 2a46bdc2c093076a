"""Dropout whose mask is a function of a key in device memory, so that it can be drawn again.

    y[i, j] = x[i, j] / (1 - p)  if  mix(mix(mix(mix(key) + site) + i) + j) >= p * 2^32,  else 0

`mix` is MurmurHash3's finaliser. Forward, recomputation and backward see one key and so one mask; a replayed CUDA graph
sees whichever key was written last. The operation is linear in x, and is its own backward pass.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass

import torch
from torch import Tensor

from strop.kernels.launch import Float, Int, Pointer, Tile, blocks, kernel, launch, tl, tuned

_BLOCK = 1024
_WORD = 2**32


@dataclass(frozen=True)
class Dropout:
    noise: Tensor  # int64 [key, p * 2^32, whether the pass learns], shared by the whole model
    site: int  # sets this layer's mask apart from the others'


def step_key(seed: int, step: int, index: int = 0) -> int:
    """The key of the step's pass number `index`."""
    return zlib.crc32(f"{seed} {step} {index}".encode())


def noise_for(key: int, probability: float, learning: bool = True) -> Tensor:
    return torch.tensor([key % _WORD, int(probability * learning * _WORD), learning])


def drop(x: Tensor, dropout: Dropout, onto: Tensor | None = None) -> Tensor:
    """Given a contiguous tensor `onto`, adds the result to it."""
    tokens, width = x.shape
    if tuned():
        y = x.new_empty(tokens, width) if onto is None else onto
        # A float, since Triton compiles anew for each integer that is 1 or a multiple of 16.
        site = float(dropout.site)
        grid = tokens, blocks(width, _BLOCK)
        launch(_drop, grid, x, y, dropout.noise, site, x.stride(0), width, ADD=onto is not None, BLOCK=_BLOCK)
        return y
    key, threshold, _ = dropout.noise
    rows = mix_plain(mix_plain(mix_plain(key) + dropout.site) + torch.arange(tokens, device=x.device))
    kept = mix_plain(rows[:, None] + torch.arange(width, device=x.device)) >= threshold
    y = (x.float() * kept / (1 - threshold / _WORD)).to(x.dtype)
    return y if onto is None else onto.add_(y)


def mix_plain(x: Tensor) -> Tensor:
    x = x & _WORD - 1
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD - 1
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD - 1
    return x ^ x >> 16


@kernel
def mix(x: Tile) -> Tile:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@kernel
def _drop(
    x: Pointer, y: Pointer, noise: Pointer, site: Float, stride: Int, width: Int, ADD: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    key, threshold = tl.load(noise).to(tl.uint32), tl.load(noise + 1).to(tl.uint32)
    of_row = mix(mix(mix(key) + tl.cast(site, tl.uint32)) + row.to(tl.uint32))
    kept = mix(of_row + columns.to(tl.uint32)) >= threshold
    scale = 1 / (1 - threshold.to(tl.float32) / 4294967296.0)
    values = tl.load(x + row * stride + columns, columns < width).to(tl.float32)
    earlier = tl.load(y + row * width + columns, columns < width) if ADD else 0.0
    tl.store(y + row * width + columns, earlier + tl.where(kept, values * scale, 0.0), columns < width)
