"""The two ways in which a layer lets tokens see earlier ones, between its first projection and its second."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from strop.kernels.attention import Layout, attend
from strop.kernels.convolution import convolve
from strop.kernels.delta import delta_rule
from strop.kernels.gated_norm import gated_norm
from strop.kernels.heads import Heads, split_heads
from strop.kernels.room import split_columns
from strop.models.shape import AttentionShape, DeltaShape


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor
    factor: float


@dataclass(frozen=True)
class Context:
    """What all the layers of one pass share."""

    layout: Layout
    sliced: bool  # whether each MLP takes the tokens in slices
    _rotations: dict[Rope, Tensor] = field(default_factory=dict)

    def rotation(self, rope: Rope) -> Tensor:
        if rope not in self._rotations:
            starts = self.layout.starts
            angles = (torch.arange(len(starts), device=starts.device) - starts)[:, None] * rope.frequencies
            self._rotations[rope] = torch.cat([angles.cos(), angles.sin()], dim=1) * rope.factor
        return self._rotations[rope]


@dataclass(frozen=True)
class Attention:
    shape: AttentionShape
    rope: Rope
    eps: float
    lends: bool  # its keys and values, to later layers
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    v_norm: Tensor | None = None

    def __call__(self, joined: Tensor, context: Context, *borrowed: Tensor) -> tuple[Tensor, ...]:
        """The output, and any keys and values that it lends."""
        shape, step = self.shape, 1 + self.shape.gated
        kinds = [Heads(0, shape.heads, self.q_norm, turned=True, step=step)]
        if shape.gated:
            kinds.append(Heads(1, shape.heads, step=step))
        if not borrowed:
            keys = shape.heads * step
            kinds.append(Heads(keys, shape.key_heads, self.k_norm, turned=True))
            kinds.append(Heads(keys if shape.keys_as_values else keys + shape.key_heads, shape.key_heads, self.v_norm))
        own = split_heads(joined, tuple(kinds), shape.size, context.rotation(self.rope), self.eps)
        q, *gate, k, v = *own, *borrowed
        out = attend(q, k, v, context.layout, shape.window, shape.scale or shape.size**-0.5)
        if gate:
            out = gated_norm(out.view_as(q), gate[0].flatten(1), None, self.eps)
        return (out, k, v) if self.lends else (out,)


@dataclass(frozen=True)
class DeltaNet:
    shape: DeltaShape
    eps: float
    taps: Tensor  # [taps, channels]
    rate: Tensor  # fp32: how fast each head's state fades
    step_bias: Tensor
    out_weight: Tensor

    def __call__(self, joined: Tensor, context: Context, *_: Tensor) -> tuple[Tensor, ...]:
        shape, layout = self.shape, context.layout
        qkv, z, scalars = split_columns(joined, [shape.channels, shape.heads * shape.size, 2 * shape.heads])
        b, a = scalars.float().chunk(2, dim=1)
        g = -self.rate * torch.nn.functional.softplus(a + self.step_bias)
        qkv = convolve(qkv, self.taps, layout, shape.size, 2 * shape.key_heads)
        return (gated_norm(delta_rule(qkv, shape.key_heads, b.sigmoid(), g, layout), z, self.out_weight, self.eps),)
