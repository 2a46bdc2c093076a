"""The native decoder as the generator runs it: the same layers and weights, with mixers that keep a cache."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from strop.kernels.adapter import write_margin
from strop.kernels.dora import row_norms, row_scales, scale_columns
from strop.kernels.few_rows import linear_few_rows, suits_few_rows
from strop.kernels.fp8_rows import no_fp8_inputs
from strop.kernels.frozen import Dense
from strop.kernels.gated_norm import gated_norm
from strop.kernels.launch import dependent_launch, use_triton
from strop.kernels.layout import NO_WINDOW
from strop.kernels.linear import linear, linear_with_margin
from strop.kernels.paged import RECURRENT, CacheSpec, PagedBatch
from strop.kernels.paged_attention import attend_paged
from strop.kernels.paged_heads import split_and_store
from strop.kernels.recurrent import recur
from strop.models.architecture import Architecture, AttentionConfig, DeltaConfig
from strop.models.language import LanguageModel
from strop.models.native.decoder import Decoder, Layer, Linear
from strop.models.native.mixers import Attention, Context, DeltaNet
from strop.models.native.mixture import Mixture
from strop.models.native.rope import steady_until


class NativeModel(LanguageModel):
    def __init__(self, decoder: Callable[[], Decoder]) -> None:
        """`decoder` is called at each step: in full training, some of its tensors are computed from the weights."""
        self._decoder, self._source = decoder, (first := decoder())
        (self._cached, self._linears), model = _with_cache(first), first.architecture
        super().__init__(first.head.weight.device, first.head.weight.dtype, model.vocab_size)
        self.paged_images, self.mrope, self.two_way_images = True, bool(model.mrope), model.two_way_images
        self.max_paged = steady_length(model)
        self.capturable = all(x is None or x.device == self.device for x in (first.embed.embedding, first.embed.table))
        self.cache_specs = cache_specs(model, self.dtype)

    def generating(self) -> AbstractContextManager[None]:
        for each in self._linears:
            each.refresh()
        return no_fp8_inputs()

    @dependent_launch()
    def logits(self, ids: Tensor, batch: PagedBatch, images: Tensor | None = None) -> Tensor:
        if (source := self._decoder()) is not self._source:
            self._source, (self._cached, self._linears) = source, _with_cache(source)
        decoder, layers = self._cached, len(source.layers)
        embedded = decoder.embed(ids if self.capturable else ids.cpu(), images)
        # In a prefill, only each run's last token goes on past the last layer that makes keys and values.
        split = decoder.architecture.last_kv_layer + 1 if batch.lengths else layers
        (hidden,) = decoder.part(range(split), [], embedded, Context(batch))
        if batch.lengths:
            rows, batch = batch.last_tokens()
            hidden = hidden[rows]
            if split < layers:
                (hidden,) = decoder.part(range(split, layers), [hidden], [x[rows] for x in embedded], Context(batch))
        head = decoder.head
        return head.logits(hidden) if head.cap or head.scale != 1 else hidden @ head.weight.T


def steady_length(model: Architecture) -> float:
    return min((steady_until(each.rope) for each in model.attentions), default=math.inf)


def cache_specs(model: Architecture, dtype: torch.dtype) -> dict[int, CacheSpec]:
    mixers = enumerate(block.mixer for block in model.blocks)
    return {index: _cache_spec(x, dtype) for index, x in mixers if getattr(x, "kv_source", None) is None}


def _cache_spec(mixer: AttentionConfig | DeltaConfig, dtype: torch.dtype) -> CacheSpec:
    if isinstance(mixer, AttentionConfig):
        return CacheSpec.of_attention(mixer.window or NO_WINDOW, mixer.kv_heads, mixer.head_dim, dtype)
    state = (mixer.heads, mixer.head_dim, mixer.head_dim), torch.float32
    return CacheSpec(RECURRENT, (((mixer.taps, mixer.channels), dtype), state))


def _with_cache(decoder: Decoder) -> tuple[Decoder, list["_InferenceLinear"]]:
    """The decoder on the same weights, with mixers that keep a cache; and its linear layers."""
    linears: list[_InferenceLinear] = []

    def projections(owner: object) -> dict[str, Any]:
        own = {name: _InferenceLinear(x) for name, x in vars(owner).items() if isinstance(x, Linear)}
        linears.extend(own.values())
        return own

    def cached(index: int, layer: Layer) -> Layer:
        mixer: Any = layer.mixer
        own = _CachedAttention(mixer) if isinstance(mixer, Attention) else _CachedDeltaNet(mixer, index)
        return replace(layer, fp8=False, mixer=own, kv_source=None, mlp=feed_forward(layer.mlp), **projections(layer))

    def feed_forward(block: Any) -> Any:
        if isinstance(block, Mixture):
            return replace(block, usage=None, shared=block.shared and feed_forward(block.shared), **projections(block))
        return replace(block, fp8=False, **projections(block))

    return replace(decoder, layers=tuple(cached(*each) for each in enumerate(decoder.layers))), linears


class _InferenceLinear:
    """A `Linear` without dropout, which takes the kernel for few rows where that is faster."""

    def __init__(self, layer: Linear) -> None:
        self._layer = replace(layer, adapter=layer.adapter and replace(layer.adapter, dropout=None))
        self._scales: Tensor | None = None
        weight = layer.weight
        self._folded = weight if layer.adapter and isinstance(weight, Dense) and weight.margin else None
        self.refresh()

    def refresh(self) -> None:
        """What follows from the adapter: the weight's margin, and DoRA's scales. Both change where graphs read them."""
        weight, adapter = self._layer.weight, self._layer.adapter
        if adapter and self._folded and use_triton():
            write_margin(adapter, self._folded.stored, self._folded.margin)
        if adapter and adapter.magnitude is not None:
            scales = row_scales(adapter, row_norms(weight, adapter))
            self._scales = scales if self._scales is None else self._scales.copy_(scales)

    def __call__(self, x: Tensor, need_output: bool = True) -> Tensor:
        if self._scales is None:
            return self._multiply(x, self._layer.bias)
        return scale_columns(self._multiply(x, None), self._scales, self._layer.bias)

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        weight, adapter = self._layer.weight, self._layer.adapter
        if suits_few_rows(len(x), weight, adapter):
            return linear_few_rows(x, weight, bias, adapter)
        if self._folded and use_triton():
            return linear_with_margin(x, self._folded, bias)
        return linear(x, weight, bias, adapter)


@dataclass(frozen=True)
class _CachedAttention:
    mixer: Attention

    def __call__(self, fused: Tensor, context: Context[PagedBatch], *_: Tensor) -> Sequence[Tensor]:
        mixer, config, batch = self.mixer, self.mixer.config, context.layout
        cache = batch.caches[mixer.layer if config.kv_source is None else config.kv_source]
        q = split_and_store(fused, mixer.kinds, context.rotation(mixer.rope), mixer.eps, batch, cache)
        out = attend_paged(q, batch, cache, config.scale or config.head_dim**-0.5, mixer.sinks)
        if config.gated:
            gate = fused.unflatten(1, (-1, config.head_dim))[:, 1 : 2 * config.heads : 2]
            out = gated_norm(out.view_as(q), gate.flatten(1), None, mixer.eps)
        return (out,)


@dataclass(frozen=True)
class _CachedDeltaNet:
    mixer: DeltaNet
    layer: int

    def __call__(self, fused: Tensor, context: Context[PagedBatch], *_: Tensor) -> Sequence[Tensor]:
        mixer, config, batch = self.mixer, self.mixer.config, context.layout
        qkv, z, scalars = fused.split([config.channels, config.heads * config.head_dim, 2 * config.heads], 1)
        out = recur(qkv, scalars, mixer.taps, mixer.rate, mixer.step_bias, batch, batch.caches[self.layer])
        return (gated_norm(out, z, mixer.out_weight, mixer.eps),)
