"""From a checkpoint to the native decoder, tensor by tensor: a 4-bit load never holds the 16-bit model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from strop.job import UserError
from strop.kernels.frozen import Dense, FourBit, Frozen
from strop.kernels.heads import Heads
from strop.kernels.linear import margin_for
from strop.models import rope
from strop.models.adapters import Adapters
from strop.models.checkpoint import Tensors
from strop.models.decoder import Decoder, Layer, Linear
from strop.models.families import EMBEDDING, FINAL_NORM, HEAD, Architecture, Joined
from strop.models.formats import pack


@dataclass(frozen=True)
class Storage:
    """How and where the frozen weights are kept."""

    weights: str
    dtype: torch.dtype
    device: torch.device
    fold: bool = False  # leave margins for the adapters
    embedding_on_host: bool = False


def load(architecture: Architecture, tensors: Tensors, adapters: Adapters, storage: Storage) -> Decoder:
    # A tied checkpoint holds the shared matrix under either name. If it holds two that differ, transformers uses both.
    stored = [key for key in (EMBEDDING, HEAD) if key in tensors.shapes] if architecture.tied else [EMBEDDING, HEAD]
    if architecture.tied and len(stored) == 2 and torch.equal(tensors[EMBEDDING], tensors[HEAD]):
        stored.pop()
    shapes = architecture.shapes()
    shapes |= dict.fromkeys(stored or [EMBEDDING], shapes.pop(EMBEDDING))
    tensors.require(shapes)
    for key in sorted(tensors.shapes.keys() - shapes.keys() - {HEAD}):
        if key.startswith("model.layers.") and not key.endswith("rotary_emb.inv_freq"):
            raise UserError(
                f"{tensors.name} holds {key}, for which its config.json has no place. "
                "Use the config that was saved with these weights."
            )

    reader = _Reader(tensors, adapters, storage)
    layers = tuple(reader.layer(architecture, index) for index in range(architecture.layers))
    head = reader.tensor(stored[-1])
    if len(stored) == 1:
        embedding = head
    else:
        embedding = tensors[EMBEDDING].to(storage.dtype) if storage.embedding_on_host else reader.tensor(EMBEDDING)
    final_norm = reader.tensor(FINAL_NORM)
    frequencies, factor = rope.frequencies(architecture.rope, architecture.head_size)
    frequencies = frequencies.to(storage.device)
    return Decoder(embedding, layers, final_norm, architecture.eps, head, frequencies, factor, reader.nbytes)


@dataclass
class _Reader:
    tensors: Tensors
    adapters: Adapters
    storage: Storage
    nbytes: int = 0

    def tensor(self, *keys: str) -> Tensor:
        """The tensors of `keys`, end to end."""
        parts = [self.tensors[key].to(self.storage.device, self.storage.dtype) for key in keys]
        self.nbytes += sum(part.nbytes for part in parts)
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def layer(self, architecture: Architecture, index: int) -> Layer:
        a = architecture
        attention_norm, mlp_norm, *of_heads = a.norms(index)
        heads = Heads(
            a.heads, a.key_heads, a.head_size, self.tensor(*of_heads).view(2, -1) if of_heads else None, a.eps
        )
        linears = {name: self.linear(joined) for name, joined in a.linears(index).items()}
        return Layer(self.tensor(attention_norm), self.tensor(mlp_norm), a.eps, heads, a.windows[index], **linears)

    def linear(self, joined: Joined) -> Linear:
        storage, adapter = self.storage, self.adapters.of(joined)
        margin = margin_for(len(adapter.a)) if storage.fold and adapter and not adapter.dropout else 0
        parts = (self.tensors[f"{name}.weight"].to(storage.device) for name in joined.outputs)
        weight: Frozen
        if storage.weights == "bf16":
            heights = list(joined.outputs.values())
            shape = sum(heights) + margin, joined.inputs + margin
            weight = Dense(torch.empty(shape, dtype=storage.dtype, device=storage.device), margin)
            for rows, part in zip(weight.stored[: sum(heights), : joined.inputs].split(heights), parts, strict=True):
                rows.copy_(part)
        else:
            weight = FourBit(tuple(pack(part, storage.weights) for part in parts), storage.dtype, margin)
        self.nbytes += weight.nbytes
        return Linear(
            weight, self.tensor(*(f"{name}.bias" for name in joined.outputs)) if joined.bias else None, adapter
        )
