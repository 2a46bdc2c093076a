"""A layer of BitLM, out of binary.py and pointer.py. With x the signs of the normed stream h, each time:

    q, k, v = sign(qkv(x))          h = h + out(point(q, k, v))
    g, u = sign(gate_up(x))         h = h + down(g * u)

The Triton form is five kernels forward. It keeps the stream before each half and q, k and v in 16 bits, as the
backward products read them, and four bytes more a channel: where q, k and v pass, and the gate's code.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from strop.kernels.attention import Layout
from strop.kernels.binary import (
    Binary,
    Prepared,
    binary_plain,
    byte,
    normed_signs_plain,
    sign,
    through_gate,
    through_norm,
)
from strop.kernels.pointer import Noise, Scoring, point
from strop.kernels.pointer_tiles import Choices, choose, through_choices

T = TypeVar("T")
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Block(NamedTuple, Generic[T]):
    qkv: T
    out: T
    gate_up: T
    down: T


@dataclass(frozen=True)
class Setting:
    """What the layers of one pass share."""

    layout: Layout
    scoring: Scoring
    noise: Noise
    eps: float

    def plain_attention(self, layer: int | Tensor) -> Attend:
        return partial(point, lengths=self.layout.lengths, scoring=self.scoring, noise=self.noise, layer=layer)


def block_plain(stream: Tensor, block: Block[Binary], attend: Attend, heads: int, eps: float) -> Tensor:
    dtype = stream.dtype
    qkv = sign(binary_plain(normed_signs_plain(stream, eps), block.qkv), dtype)
    taken = attend(*qkv.unflatten(1, (3, heads, -1)).unbind(1))
    stream = (stream + binary_plain(taken, block.out)).to(dtype)
    gate, up = sign(binary_plain(normed_signs_plain(stream, eps), block.gate_up), dtype).chunk(2, 1)
    return (stream + binary_plain(gate * up, block.down)).to(dtype)


def block_tuned(
    stream: Tensor, signs: Tensor | None, block: Block[Prepared], setting: Setting, layer: int
) -> tuple[Tensor, Tensor]:
    """The new stream and its signs in 8 bits, which save the next layer making its own."""
    signs = torch.where(stream >= 0, 1.0, -1.0).to(byte()) if signs is None else signs
    return _Tuned.apply(stream, signs, block, setting, layer)


class _Tuned(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stream: Tensor, x: Tensor, block: Block[Prepared], setting: Setting, layer: int
    ) -> tuple[Tensor, Tensor]:
        qkv, passes = block.qkv.to_signs(x)
        x, choices = choose(qkv, setting.layout.starts, setting.scoring, setting.noise, layer)
        middle, x = block.out.onto_stream(x, stream)
        x, codes = block.gate_up.to_gated(x)
        ctx.save_for_backward(stream, qkv, passes, middle, codes, *choices)
        ctx.block, ctx.setting = block, setting
        ctx.set_materialize_grads(False)
        stream, x = block.down.onto_stream(x, middle)
        ctx.mark_non_differentiable(x)
        return stream, x

    @staticmethod
    def backward(ctx: Any, dh: Tensor, _: None) -> tuple[Tensor | None, ...]:
        stream, qkv, passes, middle, codes, *choices = ctx.saved_tensors
        block, setting, dh = ctx.block, ctx.setting, dh.contiguous()
        d_thresholds = Block(*(each.layer.threshold.grad for each in block))

        dz, x = through_gate(dh @ block.down.scaled, codes, d_thresholds.gate_up)
        block.down.learn(dh, x)
        dh, x = through_norm(dz @ block.gate_up.scaled, middle, dh, d_thresholds.down, setting.eps)
        block.gate_up.learn(dz, x)

        scoring = setting.layout.ends, setting.scoring, setting.noise
        dz, x = through_choices(dh @ block.out.scaled, qkv, passes, Choices(*choices), *scoring, d_thresholds.qkv)
        block.out.learn(dh, x)
        dh, x = through_norm(dz @ block.qkv.scaled, stream, dh, d_thresholds.out, setting.eps)
        block.qkv.learn(dz, x)
        return dh, None, None, None, None
