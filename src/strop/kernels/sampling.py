"""Drawing a token from each row of logits, and a token's log-probability.

    p = softmax(logits / temperature)          token = the first whose running sum of p passes a uniform number

At temperature 0 it is the first of the most likely. The Triton forms read the logits once, for each chunk's maximum and
sum of exponentials. Those choose a chunk, and only that is read again.
"""

from __future__ import annotations

import torch
from torch import Tensor

from strop.kernels.jit import Int, Pointer, Rows, Tile, kernel, tl
from strop.kernels.launch import cdiv, contiguous_rows, launch, next_power_of_2, use_triton

_CHUNK = 2048
MIN_TEMPERATURE = 1e-5


def draw(logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> Tensor:
    if not use_triton():
        probs = (logits.float() / temperatures[:, None].clamp(min=MIN_TEMPERATURE)).softmax(1)
        # A GPU's running sums may dip by rounding, so a token is chosen only among those with a probability.
        sums = probs.cumsum(1).masked_fill_(probs == 0, -1)
        drawn = (sums >= uniforms[:, None] * sums.amax(1, keepdim=True)).byte().argmax(1)
        return drawn.where(temperatures > 0, logits.argmax(1))
    tokens = logits.new_zeros(len(logits), dtype=torch.int64)  # valid indices, also while kernels only compile
    _launch(_draw, logits, temperatures, uniforms, tokens)
    return tokens


def likeliest(logits: Tensor) -> Tensor:
    if not use_triton():
        return logits.argmax(1)
    zeros = logits.new_zeros(len(logits), dtype=torch.float32)
    return draw(logits, zeros, zeros)


def token_logprobs(logits: Tensor, tokens: Tensor, temperatures: Tensor | None = None) -> Tensor:
    """In fp32. One is not finite if its row has a logit that is NaN or too large."""
    if not use_triton():
        if temperatures is not None:
            logits = logits / temperatures[:, None].clamp(min=MIN_TEMPERATURE)
        return logits.log_softmax(1, dtype=torch.float32).gather(1, tokens[:, None])[:, 0]
    logprobs = logits.new_empty(len(logits), dtype=torch.float32)
    _launch(_token_logprobs, logits, temperatures, tokens, logprobs)
    return logprobs


def _launch(function: object, logits: Tensor, temperatures: Tensor | None, given: Tensor, out: Tensor) -> None:
    """`_chunk_sums`, and then a kernel that reads them."""
    logits, (rows, width) = contiguous_rows(logits), logits.shape
    chunk = min(next_power_of_2(width), _CHUNK)
    maxima, sums = (logits.new_empty(rows, cdiv(width, chunk), dtype=torch.float32) for _ in range(2))
    shared = logits, logits.stride(0), temperatures, maxima, sums
    sizes = {"WIDTH": width, "CHUNK": chunk, "FLOOR": MIN_TEMPERATURE}
    launch(_chunk_sums, (rows, sums.shape[1]), *shared, **sizes)
    launch(function, (rows,), *shared, given, out, CHUNKS=next_power_of_2(sums.shape[1]), **sizes)


@kernel
def _temperature(temperatures: Pointer, FLOOR: tl.constexpr) -> Tile:
    return 1.0 if temperatures is None else tl.maximum(tl.load(temperatures + tl.program_id(0)), FLOOR)


@kernel
def _chunk(logits: Rows, stride: Int, index: Int, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> Tile:
    columns = index * CHUNK + tl.arange(0, CHUNK)
    row = logits + tl.program_id(0).to(tl.int64) * stride
    return tl.load(row + columns, columns < WIDTH, float("-inf")).to(tl.float32)


@kernel
def _chunk_sums(
    logits: Rows, stride: Int, temperatures: Pointer, maxima: Pointer, sums: Pointer, WIDTH: tl.constexpr,
    CHUNK: tl.constexpr, FLOOR: tl.constexpr,
) -> None:  # fmt: skip
    x, place = _chunk(logits, stride, tl.program_id(1), WIDTH, CHUNK), tl.program_id(0) * tl.cdiv(WIDTH, CHUNK)
    top = tl.maximum(tl.max(x), -1e30)  # finite, even where every token is suppressed
    tl.store(maxima + place + tl.program_id(1), top)
    tl.store(sums + place + tl.program_id(1), tl.sum(tl.exp((x - top) / _temperature(temperatures, FLOOR))))


@kernel
def _chunk_masses(maxima: Pointer, sums: Pointer, temperature: Tile, COUNT: Int, CHUNKS: tl.constexpr) -> Tile:
    """Each chunk's maximum, and its sum of exponentials relative to the row's maximum."""
    chunks = tl.arange(0, CHUNKS)
    tops = tl.load(maxima + tl.program_id(0) * COUNT + chunks, chunks < COUNT, float("-inf"))
    own = tl.load(sums + tl.program_id(0) * COUNT + chunks, chunks < COUNT, 0.0)
    return tops, own * tl.exp((tops - tl.max(tops)) / temperature)


@kernel
def _first_past(masses: Tile, target: Tile, SIZE: tl.constexpr) -> Tile:
    """The first with a mass whose running sum passes `target`; or, if rounding leaves none, the last with a mass."""
    places = tl.arange(0, SIZE)
    last = tl.max(tl.where(masses > 0, places, 0))
    return tl.min(tl.where((masses > 0) & (tl.cumsum(masses, 0) > target), places, last))


@kernel
def _draw(
    logits: Rows, stride: Int, temperatures: Pointer, maxima: Pointer, sums: Pointer, uniforms: Pointer,
    tokens_out: Pointer, WIDTH: tl.constexpr, CHUNK: tl.constexpr, FLOOR: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    temperature, greedy = _temperature(temperatures, FLOOR), tl.load(temperatures + tl.program_id(0)) == 0
    tops, masses = _chunk_masses(maxima, sums, temperature, tl.cdiv(WIDTH, CHUNK), CHUNKS)
    top, target = tl.max(tops), tl.where(greedy, 0.0, tl.load(uniforms + tl.program_id(0)) * tl.sum(masses))
    index = _first_past(tl.where(greedy, (tops == top).to(tl.float32), masses), target, CHUNKS)
    target -= tl.sum(tl.where(tl.arange(0, CHUNKS) < index, masses, 0.0))
    x = _chunk(logits, stride, index, WIDTH, CHUNK)
    column = _first_past(tl.where(greedy, (x == top).to(tl.float32), tl.exp((x - top) / temperature)), target, CHUNK)
    tl.store(tokens_out + tl.program_id(0), index * CHUNK + column)


@kernel
def _token_logprobs(
    logits: Rows, stride: Int, temperatures: Pointer, maxima: Pointer, sums: Pointer, tokens_in: Pointer,
    logprobs: Pointer, WIDTH: tl.constexpr, CHUNK: tl.constexpr, FLOOR: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    row, temperature = tl.program_id(0).to(tl.int64), _temperature(temperatures, FLOOR)
    tops, masses = _chunk_masses(maxima, sums, temperature, tl.cdiv(WIDTH, CHUNK), CHUNKS)
    logit = tl.load(logits + row * stride + tl.load(tokens_in + row)).to(tl.float32)
    tl.store(logprobs + row, (logit - tl.max(tops)) / temperature - tl.log(tl.sum(masses)))
