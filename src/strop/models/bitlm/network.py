"""BitLM, whose matrices and activations are +-1, with every weight trained. Its layer is in block.py."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from strop.kernels.launch import use_triton
from strop.kernels.layout import Layout
from strop.kernels.loss import Head
from strop.kernels.trainable import look_up
from strop.models.architecture import HEAD, module_names
from strop.models.bitlm.architecture import LOGIT_SCALE, BitArchitecture
from strop.models.bitlm.attention import Scoring, draw_noise
from strop.models.bitlm.block import Block, Context, block_plain, block_triton
from strop.models.bitlm.linear import BinaryLinear, PreparedLinear, sign
from strop.models.checkpoint import Checkpoint
from strop.models.language import LanguageModel
from strop.models.parameters import Parameters, generator_for
from strop.models.recompute import Offload, Recomputation
from strop.models.storage import Storage


class BitLM:
    def __init__(self, arch: BitArchitecture, parameters: Parameters, storage: Storage) -> None:
        dtype, self._noise = storage.dtype, storage.noise
        prepare = storage.fold  # only the Triton kernels read prepared matrices
        self.arch, self._parameters, self.dtype, self.device = arch, parameters, dtype, parameters.values.device
        self.scoring = scoring_of(arch, self.device)
        self.blocks = [block_of(arch, index, parameters.leaf) for index in range(arch.layers)]
        self._prepared = [Block(*(PreparedLinear(each, dtype) for each in block)) for block in self.blocks if prepare]
        self._codebook = parameters.leaf(HEAD)
        self.head = Head(torch.empty_like(self._codebook, dtype=dtype), gradient=self._codebook.grad)
        self.weight_bytes = parameters.weight_bytes
        parameters.on_update = self._refresh

    def embed(self, ids: Tensor, images: None = None) -> list[Tensor]:
        return [ids.to(self.device, non_blocking=True)]

    def __call__(
        self, embedded: Sequence[Tensor], layout: Layout, recomputed: int = 0, offload: Offload = None
    ) -> Tensor:
        """What the head reads."""
        ids, leaf, (key, _, learning) = embedded[0], self._parameters.leaf, self._noise
        context = Context(layout, self.scoring, draw_noise(key, learning.float(), ids, layout.starts), self.arch.eps)
        stream = sign(look_up(leaf(self.arch.embedding), ids, None), self.dtype, clipped=False)
        recompute = Recomputation(offload)
        signs: list[Tensor] = []
        for index in range(self.arch.layers):
            if index < recomputed:
                (stream,) = recompute(partial(self._layer_alone, context, index), stream)
            else:
                stream, *signs = self._layer(context, index, stream, *signs)
        return head_input(stream, self.arch, leaf)

    def language_model(self) -> LanguageModel:
        read = self._parameters.named().__getitem__
        return import_module("strop.models.bitlm.generation").BitModel(self.arch, read, self.dtype, self.device)

    def _layer(self, context: Context, index: int, stream: Tensor, signs: Tensor | None = None) -> tuple[Tensor, ...]:
        if use_triton() and context.layout.kernel != "plain":
            return block_triton(stream, signs, self._prepared[index], context, index)
        attend, heads = context.plain_attention(index), len(self.arch.slopes)
        return (block_plain(stream, self.blocks[index], attend, heads, context.eps),)

    def _layer_alone(self, context: Context, index: int, stream: Tensor) -> tuple[Tensor, ...]:
        return self._layer(context, index, stream)[:1]

    def _refresh(self) -> None:
        for block in self._prepared:
            for layer in block:
                layer.refresh()
        self.head.weight.copy_(self._codebook.data >= 0).mul_(2).sub_(1)


def scoring_of(arch: BitArchitecture, device: torch.device) -> Scoring:
    return Scoring(torch.tensor(arch.slopes, device=device), arch.attentions[0].head_dim ** -0.5, arch.tau)


def block_of(arch: BitArchitecture, index: int, tensor: Callable[[str], Tensor]) -> Block[BinaryLinear]:
    names, parts = module_names(arch.linears_by_layer[index].values()), ("weight", "gain", "threshold")
    return Block(*(BinaryLinear(*(tensor(f"{name}.{part}") for part in parts)) for name in names))


def head_input(stream: Tensor, arch: BitArchitecture, tensor: Callable[[str], Tensor]) -> Tensor:
    """The normed stream, times the scale of the logits."""
    weight = tensor(arch.outer_tensors()["final_norm"][0]) * tensor(LOGIT_SCALE) * arch.hidden_size**-0.5
    return torch.nn.functional.rms_norm(stream, weight.shape, weight.to(stream.dtype), arch.eps)


def weights(arch: BitArchitecture, checkpoint: Checkpoint, seed: int) -> Callable[[str], Tensor]:
    """From a tensor's key to its values. Those of a bare config are drawn."""
    shapes = arch.shapes()

    def draw(key: str) -> Tensor:
        if len(shapes[key]) == 1:
            return torch.full(shapes[key], 0.0 if key.endswith(".threshold") else 1.0)
        return torch.empty(shapes[key]).normal_(0, arch.spread, generator=generator_for(seed, key))

    if checkpoint.bare:
        return draw
    tensors = checkpoint.tensors()
    tensors.require(shapes)
    for key in tensors.shapes.keys() - shapes.keys():
        raise tensors.unexpected(key)
    return tensors.__getitem__
