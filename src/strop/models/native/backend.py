"""The native decoder as a backend: frozen under adapters, or with every weight trained."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from strop.job import UserError
from strop.kernels.experts import ExpertLinear
from strop.kernels.frozen import large_tensors
from strop.kernels.loss import Head
from strop.kernels.trainable import trainable_linear
from strop.models.architecture import HEAD, Architecture, AttentionConfig, Block, FusedLinear
from strop.models.backend import Backend, Network
from strop.models.checkpoint import Checkpoint, Tensors
from strop.models.language import LanguageModel
from strop.models.native.assembly import IN_FP32, Assembly
from strop.models.native.decoder import Decoder, Linear, Projection
from strop.models.native.generation import steady_length
from strop.models.native.initial import initial
from strop.models.native.token_rows import FromIds, with_token_rows
from strop.models.parameters import Parameters, model_groups
from strop.models.peft.lora import Adapters, saved_adapter
from strop.models.peft.reading import check_fits
from strop.models.storage import Storage


class NativeBackend(Backend):
    def load_frozen(self, adapters: Adapters, storage: Storage) -> Network:
        if not self.architecture.token_rows:
            return self._frozen(adapters.of, storage)
        return with_token_rows(self._frozen(adapters.of, replace(storage, embedding_on_host=False)), adapters)

    def load_for_generation(self, storage: Storage) -> LanguageModel:
        if not self.generates():
            return super().load_for_generation(storage)
        model = self.load_saved(storage).language_model()
        model.tower = self.saved_tower(storage, self.tower_class)
        return model

    def generates(self) -> bool:
        model = self.architecture
        return self.holds_adapter() and bool(model.experts or steady_length(model) >= model.max_positions)

    def holds_adapter(self) -> bool:
        """False if it adapts what only transformers' layers can, such as the head. Those cannot adapt experts."""
        if self.adapter:
            try:
                check_fits(self.adapter, self.architecture, towers=True)
            except UserError:
                if any(update.experts for update in self.adapter.updates.values()):
                    raise
                return False
        return True

    def load_saved(self, storage: Storage, adapted: bool = True) -> Network:
        """With the checkpoint's adapter, which is only read."""
        updates = self.adapter.updates if self.adapter and adapted else {}
        return self._frozen(partial(saved_adapter, updates, storage), storage)

    def _frozen(self, adapters: Callable[[FusedLinear], Any], storage: Storage) -> Decoder:
        model, tensors = self.architecture, None if self.checkpoint.bare else self.checkpoint.tensors()
        read = tensors.__getitem__ if tensors else initial(model, self.checkpoint.config, 0)
        reader = _Frozen(model, read, tensors, adapters, storage.for_checkpoint(tensors) if tensors else storage)
        return reader.decoder(checked_ends(model, tensors))

    def load_trainable(self, seed: int, storage: Storage) -> tuple[Network, Parameters]:
        model, tensors = self.architecture, None if self.checkpoint.bare else self.checkpoint.tensors()
        ends = checked_ends(model, tensors)
        shapes, parts = model.shapes(), model.parts()
        shapes |= dict.fromkeys(ends, shapes.pop(model.embedding))
        tables = [*ends, *(key for key, part in parts.items() if part == "table")]
        fp32 = [key for key, part in parts.items() if part in IN_FP32]
        layers = [[fused.keys for fused in linears.values()] for linears in model.linears_by_layer]
        parameters = storage.parameters(model_groups(shapes, tables, fp32, layers))
        if tensors:
            # Towers for images and sound, and the like. A second copy of a tied matrix would go stale.
            others = tensors.shapes.keys() - {*shapes, HEAD}
            parameters.untrained = lambda: {tensors.in_files.get(key, key): tensors[key] for key in others}
            parameters.stored_keys = tensors.in_files
        parameters.fill(tensors.__getitem__ if tensors else initial(model, self.checkpoint.config, seed))
        weight, gradient = parameters.matrix(ends[-1:])
        head = Head(weight, scale=model.logit_scale, cap=model.logit_cap, gradient=gradient)
        decoder = partial(_Trainable(model, storage, parameters).decoder, ends)
        return FromIds(decoder, head, parameters.weight_bytes), parameters

    def miniature(self) -> Backend:
        """With one layer of each kind, whose heads are the real ones."""
        model = self.architecture
        mixers = [
            replace(x.mixer, kv_source=None) if isinstance(x.mixer, AttentionConfig) else x.mixer for x in model.blocks
        ]
        # Every token takes every expert, so that rounding cannot change its choice.
        experts = model.experts and replace(model.experts, count=4, top_k=4, intermediate_size=128, mxfp4=False)
        size = 0 if experts and not experts.shared else 512
        blocks = tuple({repr(mixer): Block(mixer, size, experts) for mixer in mixers}.values())
        small = replace(model, vocab_size=1024, per_layer_vocab_size=1024, hidden_size=256, blocks=blocks)
        small = replace(small, padding=None, token_rows=(), vision=None)
        return NativeBackend(Checkpoint("", {"initializer_range": 0.05}, bare=True), small)


def checked_ends(model: Architecture, tensors: Tensors | None) -> list[str]:
    """Account for every tensor, and give the keys of the embedding and the head: one, if they are tied."""
    if tensors is None:
        return [model.embedding] if model.tied else [model.embedding, HEAD]
    if model.embedding not in tensors.shapes:  # transformers saves a multimodal model's text part under its old names
        tensors.rename("model.language_model.", model.prefix)
    for old, new in model.renamed:
        tensors.rename(old, new)
    for fused in (each for each in model.all_linears() if each.experts):
        tensors.stack_experts(fused.keys[0], fused.shapes()[fused.keys[0]])
    # A tied checkpoint holds the shared matrix under either name. If it holds two that differ, transformers uses both.
    ends = [key for key in (model.embedding, HEAD) if key in tensors.shapes or not model.tied] or [model.embedding]
    if model.tied and len(ends) == 2 and torch.equal(tensors[model.embedding], tensors[HEAD]):
        ends.pop()
    shapes = model.shapes()
    shapes |= dict.fromkeys(ends, shapes.pop(model.embedding))
    tensors.require(shapes)
    sharing = [str(i) for i, block in enumerate(model.blocks) if getattr(block.mixer, "kv_source", None) is not None]
    unused = rf"rotary_emb\.inv_freq$|layers\.({'|'.join(sharing)})\.self_attn\.[kv]_"
    for key in sorted(tensors.shapes.keys() - shapes.keys()):
        if key.startswith(f"{model.prefix}layers.") and not re.search(unused, key):
            raise tensors.unexpected(key)
    return ends


class _Frozen(Assembly):
    """Reads tensor by tensor, so that a 4-bit load never holds the 16-bit model."""

    def __init__(
        self,
        model: Architecture,
        read: Callable[[str], Tensor],
        tensors: Tensors | None,
        adapters: Callable[[FusedLinear], Any],
        storage: Storage,
    ) -> None:
        super().__init__(model, storage)
        self._read, self._tensors, self._adapters = read, tensors, adapters

    def tensor(self, key: str, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self._read(key).to(self.storage.device, dtype or self.storage.dtype)
        self.weight_bytes += tensor.nbytes
        return tensor

    def table(self, key: str) -> Tensor:
        return self._read(key).to(self.storage.dtype) if self.storage.embedding_on_host else self.tensor(key)

    def linears(self, layer: int) -> dict[str, Projection | ExpertLinear]:
        linears: dict[str, Any] = {
            part: self._linear(fused) for part, fused in self.model.linears_by_layer[layer].items()
        }
        weights = [each.weight for each in linears.values()]
        self.weight_bytes += sum(weight.nbytes for weight in weights)
        if sharding := self.storage.sharding:
            self.weight_bytes -= sharding.add_frozen_layer([x for weight in weights for x in large_tensors(weight)])
        return dict(linears)

    def _linear(self, fused: FusedLinear) -> Linear | ExpertLinear:
        keys, adapter = fused.keys, self._adapters(fused)
        packed = [part for key in keys if self._tensors and (part := self._tensors.packed(key, self.storage.device))]
        parts = packed if len(packed) == len(keys) else [self._read(key) for key in keys]
        if fused.experts:
            stack: Any = parts[0].mT if isinstance(parts[0], Tensor) and fused.experts.transposed else parts[0]
            return ExpertLinear(self.storage.frozen_experts(stack), fused.matrices, self.bias(fused), adapter)
        return Linear(self.storage.frozen(parts, adapter), self.bias(fused), adapter)


class _Trainable(Assembly):
    """Each micro-batch assembles the decoder anew, so that autograd tracks what is derived from the weights."""

    def __init__(self, model: Architecture, storage: Storage, parameters: Parameters) -> None:
        super().__init__(model, storage)
        self._parameters = parameters

    def tensor(self, key: str, dtype: torch.dtype | None = None) -> Tensor:
        leaf = self._parameters.leaf(key)
        return leaf.to(dtype or leaf.dtype)

    def linears(self, layer: int) -> dict[str, Projection | ExpertLinear]:
        return {part: self._linear(fused) for part, fused in self.model.linears_by_layer[layer].items()}

    def _linear(self, fused: FusedLinear) -> Projection | ExpertLinear:
        matrix = self._parameters.matrix(fused.keys)
        if not fused.experts:
            return partial(trainable_linear, matrix, self.bias(fused), fp8=self.storage.fp8_inputs)
        return ExpertLinear(matrix, fused.matrices, self.bias(fused), transposed=fused.experts.transposed)
