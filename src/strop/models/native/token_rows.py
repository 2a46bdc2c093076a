"""A frozen decoder of which some rows of the embedding and the head are trained."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from strop.job import UserError
from strop.kernels.layout import Layout
from strop.kernels.loss import Head
from strop.models.language import LanguageModel
from strop.models.native.decoder import Decoder
from strop.models.native.generation import NativeModel
from strop.models.native.mixers import Context
from strop.models.parameters import Parameters
from strop.models.peft.targets import EMBEDDING, HEAD, row_keys
from strop.models.recompute import Offload


class FromIds:
    """A network whose embedding has a gradient, so that its look-up must be inside the CUDA graphs."""

    def __init__(self, decoder: Callable[[], Decoder], head: Head, weight_bytes: int) -> None:
        self._decoder, self.head, self.weight_bytes = decoder, head, weight_bytes

    def embed(self, ids: Tensor, images: Tensor | None = None) -> list[Tensor]:
        ids = ids.to(self.head.weight.device, non_blocking=True)
        return [ids] if images is None else [ids, images]

    def __call__(self, ids: Sequence[Tensor], layout: Layout, recomputed: int, offload: Offload) -> Tensor:
        decoder = self._decoder()
        return decoder(decoder.embed(*ids), layout, recomputed, offload)

    def language_model(self) -> LanguageModel:
        return NativeModel(self._decoder)

    def part(
        self, layers: range, carried: Sequence[Tensor], ids: Sequence[Tensor], context: Context, recomputed: int,
        offload: Offload,
    ) -> list[Tensor]:  # fmt: skip
        decoder = self._decoder()
        embedded = decoder.embed(*ids) if decoder.architecture.per_layer_size or not carried else []
        return decoder.part(layers, carried, embedded, context, recomputed, offload)


def with_token_rows(decoder: Decoder, parameters: Parameters) -> FromIds:
    """The rows start as the tables have them, and are copied into the tables after each update."""
    model, head = decoder.architecture, decoder.head
    if model.tied and decoder.embed.embedding is not head.weight:
        raise UserError(
            "The model's embedding and head differ, though its config ties them. Untie them in config.json."
        )
    ids = torch.tensor(model.token_rows, device=head.weight.device)
    tables = {EMBEDDING: decoder.embed.embedding, HEAD: head.weight}
    rows = {part: parameters.leaf(key) for part, key in row_keys(model).items()}
    for part, leaf in rows.items():
        leaf.data.copy_(tables[part][ids])

    def copy_rows() -> None:
        for part, leaf in rows.items():
            tables[part].data.index_copy_(0, ids, leaf.data.to(head.weight.dtype))

    parameters.on_update = copy_rows
    trained = replace(decoder, embed=replace(decoder.embed, trained=(ids, rows[EMBEDDING])))
    head = replace(head, gradient=rows.get(HEAD, rows[EMBEDDING]).grad, trained_ids=ids)
    return FromIds(lambda: trained, head, decoder.weight_bytes)
