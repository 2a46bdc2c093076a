"""BitLM's attention, in which each query takes the value of one key. q, k and v hold +-1.

    s[i, j] = scale * q[i] . k[j] - slope * (i - j) + g[i, j]          start[i] <= j <= i
    out[i] = v[argmax over j of s[i, j]]                               of equals, the earliest

The values get their true gradient. The choice gets that of p = softmax(s / tau):

    dv[j] = sum of do[i] over the i that took j          ds = p * (do v^T - rowsum(p * do v^T)) / tau

g is Gumbel noise, up to a constant: -log(-log2(u)), where u is the top half of a[i] * b[j] modulo 2^32. b is an odd
hash of a token, its place in its document and the step's key; a hashes that again with the layer and the head. An odd
factor permutes the words, so along a row or a column the draws are as independent as the hashes, and each costs one
multiplication. No packing changes them.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from strop.kernels.dropout import mix_plain

# u lies between 2^-17 and 1 - 2^-17, and g therefore between these.
LEAST_NOISE, MOST_NOISE = -2.9, 11.5
# A key whose score is this many tau below the best has less than 2^-24 of its weight.
NEGLIGIBLE = 16.7
GRAIN = 64  # tokens in a tile of the Triton form


@dataclass(frozen=True)
class Scoring:
    slopes: Tensor  # fp32, one for each head
    scale: float
    tau: float


@dataclass(frozen=True)
class Noise:
    seeds: Tensor  # int32, for each token: b; filled up to a multiple of GRAIN
    loudness: Tensor  # fp32, one value: 1, or 0 for no noise


def draw_noise(key: Tensor, loudness: Tensor, ids: Tensor, starts: Tensor) -> Noise:
    places = torch.arange(len(ids), device=ids.device) - starts
    seeds = (mix_plain(mix_plain(mix_plain(key) + places) + ids) | 1).int()
    return Noise(torch.nn.functional.pad(seeds, (0, -len(ids) % GRAIN)), loudness)


def row_seeds(b: Tensor, layer: int | Tensor, heads: int) -> Tensor:
    """int32 [heads, tokens]: a."""
    sites = layer * heads + torch.arange(heads, device=b.device)[:, None]
    return (mix_plain(b + 2 * sites) | 1).int()


def gumbel(a: Tensor, b: Tensor) -> Tensor:
    return -torch.log(-torch.log2(((a * b >> 16 & 0xFFFF) + 0.5) / 2**16))


def point(
    q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...], scoring: Scoring, noise: Noise, layer: int | Tensor
) -> Tensor:
    """From [tokens, heads, size] each, to [tokens, heads * size]."""
    b = noise.seeds[: len(q)]
    a = row_seeds(b, layer, q.shape[1]).T
    # Documents of one length go together.
    batch, spans = (len(lengths), (len(q),)) if len(set(lengths)) == 1 else (1, lengths)
    taken = []
    for parts in zip(*(x.split(spans) for x in (q, k, v, a, b[:, None])), strict=True):
        queries, keys, values, rows, columns = (x.unflatten(0, (batch, -1)).transpose(1, 2) for x in parts)
        places = torch.arange(queries.shape[2], device=q.device)
        g = noise.loudness * gumbel(rows[..., None], columns[..., None, :])
        s = scores(queries, keys, places[:, None] - places, scoring) + g
        p = (s / scoring.tau).softmax(-1).to(v.dtype)
        taken.append(_Take.apply(p, values, s.argmax(-1, keepdim=True)).transpose(1, 2).flatten(0, 1))
    return torch.cat(taken).flatten(1)


def scores(q: Tensor, k: Tensor, distances: Tensor, scoring: Scoring) -> Tensor:
    """Without the noise. q and k are [..., heads, tokens, size]."""
    alibi = (scoring.slopes[:, None, None] * distances).masked_fill(distances < 0, torch.inf)
    return (q @ k.mT).float() * scoring.scale - alibi


class _Take(torch.autograd.Function):
    """The chosen values, with the gradient for p that p @ v would give."""

    @staticmethod
    def forward(ctx: Any, p: Tensor, v: Tensor, chosen: Tensor) -> Tensor:
        ctx.save_for_backward(v, chosen)
        return v.gather(2, chosen.expand_as(v))

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor | None, ...]:
        v, chosen = ctx.saved_tensors
        dv = torch.zeros_like(v, dtype=torch.float32).scatter_add(2, chosen.expand_as(v), do.float())
        return do @ v.mT, dv.to(v.dtype), None
