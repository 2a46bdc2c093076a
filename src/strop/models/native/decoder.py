"""The native decoder. It works on one flat stream of tokens, [tokens, hidden size], with no padding in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from strop.kernels.adapter import Adapter
from strop.kernels.dora import dora_linear
from strop.kernels.frozen import Frozen
from strop.kernels.gate import gate
from strop.kernels.launch import send
from strop.kernels.layout import Layout
from strop.kernels.linear import linear
from strop.kernels.loss import Head
from strop.kernels.norm import Update, add_norm
from strop.models.architecture import Architecture
from strop.models.language import LanguageModel
from strop.models.native.embeddings import Embeddings
from strop.models.native.mixers import Context
from strop.models.native.mixture import Mixture
from strop.models.recompute import Offload, Recomputation

if TYPE_CHECKING:
    from strop.models.sharding import Sharding

SLICE_TOKENS = 8192
Projection = Callable[..., Tensor]  # a Linear, or one whose own weight is trained
Part = Callable[[range, Sequence[Tensor], Sequence[Tensor], Context], list[Tensor]]


@dataclass(frozen=True)
class Linear:
    weight: Frozen
    bias: Tensor | None
    adapter: Adapter | None

    def __call__(self, x: Tensor, need_output: bool = True) -> Tensor:
        if self.adapter and self.adapter.magnitude is not None:  # whose gradient needs the output
            return dora_linear(x, self.weight, self.bias, self.adapter)
        return linear(x, self.weight, self.bias, self.adapter, need_output)


@dataclass(frozen=True)
class Mlp:
    """A layer's feed-forward block."""

    gate_up: Projection
    down: Projection
    gelu: bool
    fp8: bool

    def __call__(self, x: Tensor, need_output: bool, first: int = 0) -> Tensor:
        return self.down(gate(self.gate_up(x), self.gelu, self.fp8), need_output)


@dataclass(frozen=True)
class Layer:
    eps: float
    fp8: bool  # whether the projections read FP8
    mixer_norm: Tensor
    mix_in: Projection
    mixer: Callable[..., Sequence[Tensor]]  # Attention or DeltaNet, or their forms with a cache
    mix_out: Projection
    mlp: Mlp | Mixture
    mlp_norm: Tensor | None = None  # which a block that has norms of its own lacks
    residual_scale: float = 1.0
    # The rest are Gemma's.
    mixer_update_norm: Tensor | None = None
    mlp_update_norm: Tensor | None = None
    scale: Tensor | None = None
    kv_source: int | None = None
    per_layer_in: Projection | None = None
    per_layer_out: Projection | None = None
    per_layer_update_norm: Tensor | None = None

    def __call__(
        self, context: Context, stream: Tensor, update: Update | None, extras: Sequence[Tensor], need_output: bool
    ) -> tuple[Tensor, Update, list[Tensor]]:
        """The residual stream, the update that the next norm adds to it, and any keys and values for later layers.

        `extras` are any keys and values of an earlier layer, then any embedding of this layer's own.
        """
        stream, x = self._add_norm(stream, update, self.mixer_norm)
        x, *shared = self.mixer(self.mix_in(x), context, *(extras[:2] if self.kv_source is not None else ()))
        update = Update(self._scaled(self.mix_out(x)), self.mixer_update_norm)
        stream, x = self._add_norm(context.kept(stream), update, self.mlp_norm)
        need_output = need_output or self.mlp_update_norm is not None
        x = self._scaled(self._mlp_in_slices(x, need_output) if context.sliced else self.mlp(x, need_output))
        if not (self.per_layer_in and self.per_layer_out):
            return stream, Update(x, self.mlp_update_norm, self.scale), shared
        stream, x = self._add_norm(stream, Update(x, self.mlp_update_norm), None)
        x = torch.nn.functional.gelu(self.per_layer_in(x), approximate="tanh") * extras[-1]
        return stream, Update(self.per_layer_out(x), self.per_layer_update_norm, self.scale), shared

    def alone(self, context: Context, recomputed: bool, stream: Tensor, *extras: Tensor) -> tuple[Tensor, ...]:
        """As one function from stream to stream, which is what recomputation and FSDP2 wrap."""
        # A recomputed layer's second run, the one with gradients on, is for the backward pass alone.
        need_output = not (recomputed and torch.is_grad_enabled())
        stream, update, shared = self(context, stream, None, extras, need_output)
        return self._add_norm(stream, update, None)[0], *shared

    def _scaled(self, x: Tensor) -> Tensor:
        return x if self.residual_scale == 1 else x * self.residual_scale

    def _add_norm(self, stream: Tensor, update: Update | None, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        return add_norm(stream, update, weight, self.eps, self.fp8)

    def _mlp_in_slices(self, x: Tensor, need_output: bool) -> Tensor:
        """Each slice of the tokens is recomputed on its own, so the MLP's wide middle never exists whole."""

        def of_slice(first: int, part: Tensor) -> tuple[Tensor]:
            again = torch.is_grad_enabled()
            return (self.mlp(part, not again, first) if again or need_output else torch.empty_like(part),)

        parts = zip(range(0, len(x), SLICE_TOKENS), x.split(SLICE_TOKENS), strict=True)
        return torch.cat([Recomputation()(partial(of_slice, first), part)[0] for first, part in parts])


@dataclass(frozen=True)
class Decoder:
    embed: Embeddings
    layers: tuple[Layer, ...]
    architecture: Architecture
    final_norm: Tensor
    head: Head
    weight_bytes: int
    sharding: "Sharding | None"

    def __call__(self, embedded: Sequence[Tensor], layout: Layout, recomputed: int, offload: Offload) -> Tensor:
        """What the head reads: of all tokens, or of `layout.needed`."""
        # Offloading is the last resort for memory, so a long micro-batch then also takes its MLPs in slices.
        context = Context(layout, offload is not None and layout.table.shape[1] > SLICE_TOKENS)
        part = partial(self.part, recomputed=recomputed, offload=offload)
        return in_parts(part, self.architecture, embedded, context)

    def language_model(self) -> LanguageModel:
        return import_module("strop.models.native.generation").NativeModel(lambda: self)

    def part(
        self, layers: range, carried: Sequence[Tensor], embedded: Sequence[Tensor], context: Context,
        recomputed: int = 0, offload: Offload = None,
    ) -> list[Tensor]:  # fmt: skip
        """Run some of the layers. Those that end the model return what the head reads.

        Others return what is `carried` to the next part: the residual stream, then any keys and values that are shared.
        """
        sources = sorted({layer.kv_source for layer in self.layers if layer.kv_source is not None})
        shared = {source: list(carried[1 + 2 * index :][:2]) for index, source in enumerate(sources)}
        stream, update = (carried or embedded)[0], None
        per_layer, recompute = [x.unbind(1) for x in embedded[1:]], Recomputation(offload and offload[layers.start :])
        for index in layers:
            layer = self.layers[index]
            extras = [*(() if layer.kv_source is None else shared[layer.kv_source]), *(x[index] for x in per_layer)]
            if index >= recomputed and not self.sharding:
                stream, update, shared[index] = layer(context, stream, update, extras, True)
                continue
            run = partial(layer.alone, context, index < recomputed)
            if index < recomputed:
                run = partial(recompute, run)
            if self.sharding:
                run = partial(self.sharding.run_layer, index, run)
            stream, *shared[index] = run(stream, *extras)
        if layers.stop == len(self.layers):
            return [add_norm(stream, update, self.final_norm, self.architecture.eps)[1]]
        if update is not None:
            stream = add_norm(stream, update, None, self.architecture.eps)[0]
        return [stream, *(x for source in sources for x in shared[source])]


def in_parts(part: Part, model: Architecture, embedded: Sequence[Tensor], context: Context) -> Tensor:
    """The whole model, through `Decoder.part` or what stands in for it.

    Once the last keys and values are made, only any `layout.needed` tokens go on.
    """
    layout = context.layout
    if layout.needed is None:
        return part(range(model.layers), [], embedded, context)[0]
    last, narrowed = model.last_kv_layer, layout.attending(layout.needed)
    carried = part(range(last), [], embedded, context)
    rows = send(layout.needed - (int(layout.queries.on_host[0]) if layout.queries else 0), carried[0].device)
    embedded = [x.index_select(0, rows) for x in embedded]
    carried = part(range(last, last + 1), carried, embedded, replace(context, rows=rows, narrowed=narrowed))
    if last + 1 < model.layers:
        carried = part(range(last + 1, model.layers), carried, embedded, replace(context, layout=narrowed))
    return carried[0]
