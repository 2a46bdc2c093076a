"""The native decoder. It works on one flat stream of tokens, [tokens, width], with no padding between documents."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from strop.kernels.adapter import Adapter
from strop.kernels.attention import Layout, attend
from strop.kernels.frozen import Frozen
from strop.kernels.gate import gate
from strop.kernels.heads import Heads, split_heads
from strop.kernels.linear import linear
from strop.kernels.norm import add_norm
from strop.models.recompute import Recomputation


@dataclass(frozen=True)
class Linear:
    weight: Frozen
    bias: Tensor | None
    adapter: Adapter | None

    def __call__(self, x: Tensor, read: bool = True) -> Tensor:
        return linear(x, self.weight, self.bias, self.adapter, read)


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    mlp_norm: Tensor
    eps: float
    heads: Heads
    window: int | None
    qkv: Linear
    out: Linear
    gate_up: Linear
    down: Linear

    def __call__(
        self, stream: Tensor, update: Tensor | None, layout: Layout, rotation: Tensor, read: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The residual stream and the update still to be added to it, which the next norm does in passing."""
        stream, x = add_norm(stream, update, self.attention_norm, self.eps)
        x = attend(*split_heads(self.qkv(x), self.heads, rotation), layout, self.window)
        stream, x = add_norm(stream, self.out(x), self.mlp_norm, self.eps)
        return stream, self.down(gate(self.gate_up(x)), read)


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor  # on the card or in host memory
    layers: tuple[Layer, ...]
    final_norm: Tensor
    eps: float
    head: Tensor
    frequencies: Tensor
    rope_factor: float
    weight_bytes: int

    def embed(self, ids: Tensor) -> Tensor:
        """From ids in host memory to the first layer's input."""
        if self.embedding.device == self.head.device:
            return self.embedding[ids.to(self.head.device, non_blocking=True)]
        rows = torch.empty(len(ids), self.embedding.shape[1], dtype=self.embedding.dtype, pin_memory=True)
        return torch.index_select(self.embedding, 0, ids, out=rows).to(self.head.device, non_blocking=True)

    def __call__(self, stream: Tensor, layout: Layout, recomputed: int = 0, offload: bool = False) -> Tensor:
        """What the head reads. The first `recomputed` layers keep only their inputs; with `offload`, on the host."""
        positions = torch.arange(len(stream), device=stream.device) - layout.starts
        angles = positions[:, None] * self.frequencies
        rotation = torch.cat([angles.cos(), angles.sin()], dim=1) * self.rope_factor

        recompute = Recomputation(offload)
        for layer in self.layers[:recomputed]:
            stream = recompute(partial(_whole, layer, layout, rotation), stream)
        update = None
        for layer in self.layers[recomputed:]:
            stream, update = layer(stream, update, layout, rotation)
        return add_norm(stream, update, self.final_norm, self.eps)[1]


def _whole(layer: Layer, layout: Layout, rotation: Tensor, stream: Tensor) -> Tensor:
    # The second run, the one with gradients on, is for the backward pass alone: nothing reads its last product.
    return torch.add(*layer(stream, None, layout, rotation, read=not torch.is_grad_enabled()))
