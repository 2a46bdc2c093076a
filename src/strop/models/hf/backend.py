"""The transformers backend: any causal language model that the native decoder does not cover."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import nn

from strop.job import UserError
from strop.kernels.frozen import large_tensors
from strop.models.architecture import Architecture, AttentionConfig, Block, FusedLinear
from strop.models.backend import Backend, Network
from strop.models.checkpoint import Checkpoint
from strop.models.hf import building
from strop.models.hf.network import network_of
from strop.models.native.backend import NativeBackend
from strop.models.parameters import Parameters, model_groups
from strop.models.peft.lora import Adapters
from strop.models.storage import Storage
from strop.models.tower import AttachedTower
from strop.models.vision import Vision

log = logging.getLogger("strop")
_SPARE_TOKENS = 256  # of padding, which cost less than another forward pass


@dataclass(frozen=True, kw_only=True)
class TransformersArchitecture(Architecture):
    """Its linear layers and tensors are exact. Its blocks are a guess, for estimates of memory and operations."""

    layer_names: tuple[str, ...]
    found: tuple[FusedLinear, ...]
    stored: dict[str, tuple[int, ...]]
    with_towers: bool

    @property
    def multimodal(self) -> bool:
        return self.with_towers

    def linears(self, index: int) -> dict[str, FusedLinear]:
        start = f"{self.layer_names[index]}."
        return {name: linear for linear in self.found for name in linear.outputs if name.startswith(start)}

    @cached_property
    def layer_sizes(self) -> list[int]:
        return [sum(prod(x) for key, x in self.stored.items() if key.startswith(f"{at}.")) for at in self.layer_names]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(self.stored)

    @property
    def looked_up(self) -> int:
        return 0


class TransformersBackend(Backend):
    architecture: TransformersArchitecture
    attention_kernels = ("plain",)
    tower_class = AttachedTower
    draws_noise = True  # for the model's own dropout

    def __init__(self, checkpoint: Checkpoint, lacking: str) -> None:
        model = building.skeleton(checkpoint)
        super().__init__(checkpoint, _outline(model, checkpoint, lacking))
        self.description = f"through transformers, since strop's own decoder lacks {lacking}"
        self.unsupported = {
            "offload": "goes through transformers, which offloads nothing. Leave --offload out.",
            "share": "goes through transformers, which takes no prefix trees. Leave --share out.",
            "full fp8": "goes through transformers, whose trained layers have no FP8. Leave --weights out.",
        }
        in_layers = [x for layer in building.blocks(model).values() for x in layer.parameters()]
        if len(set(in_layers)) < len(in_layers):
            self.unsupported |= {"shard": "has layers with common weights, which cannot be sharded. Leave --shard out."}
        # A longer row may change the rope scaling of all rows in its batch.
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        self._unscaled_length = rope.get("original_max_position_embeddings") or self.architecture.max_positions

    def split(self, lengths: Sequence[int]) -> list[int]:
        """Into padded batches of similar lengths."""
        batches = [[lengths[0]]]
        for length in lengths[1:]:
            longer = [*batches[-1], length]
            if max(longer) <= self._unscaled_length and max(longer) * len(longer) <= 1.25 * sum(longer) + _SPARE_TOKENS:
                batches[-1] = longer
            else:
                batches.append([length])
        return list(map(len, batches))

    def load_frozen(self, adapters: Adapters, storage: Storage) -> Network:
        tensors = self.checkpoint.tensors()
        model, packing = building.pretrained(self.checkpoint, tensors), storage.for_checkpoint(tensors)
        if any("experts" in key and parameter.ndim == 3 for key, parameter in model.named_parameters()):
            log.warning(
                f"The experts of {tensors.name} are neither adapted nor quantised, since it goes through transformers. "
                "Load the adapter with PEFT 0.22 or later: earlier ones may skip its MLP layers."
            )
        layers, weight_bytes = building.blocks(model), 0
        for layer, linears in zip(layers.values(), self.architecture.linears_by_layer, strict=True):
            by_name = {name: adapters.of(linear) for name, linear in linears.items()}
            building.replace_linears(model, tensors, by_name, packing)
            weights = [model.get_submodule(name).linear.weight for name in linears]
            weight_bytes += sum(weight.nbytes for weight in weights)
            if storage.sharding:
                building.cast(layer.parameters(), model.get_input_embeddings().weight.dtype, storage)
                large = [x for weight in weights for x in large_tensors(weight)]
                weight_bytes -= storage.sharding.add_frozen_layer([*large, *layer.parameters()])
        weight_bytes += sum(x.nbytes for x in building.move(model, storage).parameters())
        return network_of(model, list(layers.values()), storage, weight_bytes, self.checkpoint.name)

    def load_trainable(self, seed: int, storage: Storage) -> tuple[Network, Parameters]:
        """With transformers' own layers, whose parameters become views of the flat vector."""
        base = self.checkpoint
        tensors = None if base.bare else base.tensors()
        model = building.pretrained(base, tensors) if tensors else building.from_scratch(base, seed)
        own, stored = dict(model.named_parameters()), model.get_input_embeddings().weight.dtype
        ends = {x.weight for x in model.modules() if isinstance(x, nn.Embedding) or x is model.get_output_embeddings()}
        tables, fp32 = {key for key in own if own[key] in ends}, {key for key in own if own[key].dtype != stored}
        layers = building.blocks(model)

        def matrices(layer: str) -> Iterator[list[str]]:
            keys = (key for key in own if key.startswith(f"{layer}.") and key not in tables and key not in fp32)
            return ([key] for key in keys if own[key].ndim > 1)

        shapes = {key: tuple(x.shape) for key, x in own.items()}
        parameters = storage.parameters(model_groups(shapes, tables, fp32, map(matrices, layers)))
        parameters.fill(lambda key: own[key].data)
        for key, parameter in own.items():
            leaf = parameters.leaf(key)
            parameter.data, parameter.grad_dtype = leaf.data, torch.float32
            parameter.requires_grad_().grad = leaf.grad
        buffers = {key: x for key, x in model.state_dict(keep_vars=True).items() if not isinstance(x, nn.Parameter)}
        building.cast(buffers.values(), stored, storage)
        parameters.untrained = lambda: buffers | (building.non_text_tensors(tensors) if tensors else {})
        model.config.dtype = storage.dtype
        model.to(storage.device)
        return network_of(model, list(layers.values()), storage, parameters.weight_bytes, base.name), parameters

    def miniature(self) -> Backend:
        """Of strop's kernels, this backend uses only those that any decoder does."""
        block = Block(AttentionConfig(4, 4, 64, {"rope_type": "default", "rope_theta": 1e4}), 512)
        return NativeBackend(self.checkpoint, Architecture(1024, 256, (block,), 1e-6, 1024, tied=False)).miniature()


def _outline(model: Any, checkpoint: Checkpoint, lacking: str) -> TransformersArchitecture:
    head, found, text = model.get_output_embeddings(), building.projections(model), model.config.get_text_config()
    if not isinstance(head, nn.Linear) or not found:
        raise UserError(
            f"{checkpoint.name} has no blocks of linear layers under a linear head. Give a causal language model."
        )
    decoder, layers = model.get_decoder().named_modules(), tuple(building.blocks(model))
    width, heads = head.in_features, getattr(text, "num_attention_heads", 1)
    attention = AttentionConfig(heads, heads, max(width // heads, 1), {"rope_type": "default"})
    experts = getattr(text, "num_experts_per_tok", 0) * (getattr(text, "moe_intermediate_size", 0) or 4 * width)
    return TransformersArchitecture(
        vocab_size=head.out_features,
        hidden_size=width,
        blocks=(Block(attention, max(experts, *(linear.inputs for linear in found))),) * len(layers),
        eps=0.0,
        max_positions=getattr(text, "max_position_embeddings", None) or 2**24,
        tied=head.weight is model.get_input_embeddings().weight,
        bounded=any(isinstance(x, nn.Embedding) and re.search(building.POSITIONS, key) for key, x in decoder),
        vision=Vision.of(checkpoint),
        lacking=lacking,
        layer_names=layers,
        found=tuple(found),
        stored={key: tuple(parameter.shape) for key, parameter in model.named_parameters()},
        with_towers=building.is_multimodal(checkpoint.config, model.config),
    )
