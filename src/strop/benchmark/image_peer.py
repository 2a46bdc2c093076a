"""A peer on data with images. Its rows are padded, as in TRL and Unsloth, and strop's threads decode for it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from strop.benchmark import batches, peer_mixers
from strop.benchmark.arms import Arm
from strop.benchmark.peers import Peer
from strop.corpus.example import Example, TokenSequence, sequences_of, supervised_tokens
from strop.images.decoding import Decoding, Images
from strop.images.image import Segment
from strop.images.processor import processor_of
from strop.models.checkpoint import Checkpoint
from strop.runtime.hardware import DTYPES


class ImagePeer(Peer):
    with_tower = True

    def __init__(self, arm: Arm, checkpoint: Checkpoint) -> None:
        super().__init__(arm, checkpoint)
        self.decoding = Decoding()

    def loss(self, examples: Sequence[Example], learn: bool) -> tuple[Tensor, int]:
        sequences, supervised, device = sequences_of(examples), supervised_tokens(examples), self.hardware.device
        self.decoding.expect(_images([*sequences, *sequences_of(self.upcoming())]))
        capacity, total = (self.plan.micro_batch or 1) * self.job.seq_len, torch.zeros((), device=device)
        both = zip(batches.by_length(sequences, capacity), batches.padded(sequences, capacity), strict=True)
        with peer_mixers.backends(mixed=True):
            for some, batch in both:
                inputs: dict[str, Any] = {name: torch.from_numpy(array).to(device) for name, array in batch.items()}
                if images := _images(some):
                    pixels = _joined(self.decoding.take(images), device)
                    inputs |= processor_of(images[0][0].processor).keywords(pixels, inputs["input_ids"])
                with torch.autocast(device.type, DTYPES[self.job.dtype], enabled=self.job.dtype != "fp32"):
                    # Not every model that takes images reads `num_items_in_batch`.
                    loss = self.model(**inputs, use_cache=False).loss * (supervised_tokens(some) / supervised)
                if learn:
                    self._scaler.scale(loss).backward()
                total += loss.detach()
        return total, supervised


def _images(sequences: Sequence[TokenSequence]) -> list[Images]:
    return [(image,) for each in sequences for image in Segment(each.ids, each.images).reached]


def _joined(inputs: list[dict[str, Any]], device: torch.device) -> dict[str, Tensor]:
    """SmolVLM's images differ in their second dimension, the tiles, which its model flattens into the first."""
    dim = int(len({tuple(x.shape[1:] for x in each.values()) for each in inputs}) > 1)
    return {key: torch.cat([torch.from_numpy(each[key]).to(device) for each in inputs], dim) for key in inputs[0]}
