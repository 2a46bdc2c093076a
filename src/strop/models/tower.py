"""A model's vision tower at work: from a micro-batch's images to what its network takes in their place."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from importlib import import_module
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from strop.images.decoding import Decoding
from strop.images.image import Image, Segment, image_spans, mrope_positions, vector_ranges
from strop.images.processor import processor_of
from strop.job import UserError
from strop.kernels.attention import WITHOUT_CUDNN
from strop.kernels.dropout import rng_state
from strop.kernels.launch import send
from strop.models.architecture import Architecture, FusedLinear, module_names
from strop.models.recompute import Recomputation
from strop.models.storage import Storage

# Image tokens in one call of the tower, unless one image has more. A call that is trained keeps its activations.
CALL_TOKENS, TRAINED_CALL_TOKENS = 4096, 512
_CACHE_BYTES = 8 * 2**30


def cache_bytes() -> int:
    """Of host memory, for a frozen tower's output."""
    return min(_CACHE_BYTES, psutil.virtual_memory().available // 4)


def layout_rows(model: Architecture, segments: Sequence[Segment]) -> list[NDArray[np.int32]]:
    """What images add to a `Layout`. No model that has any stores a trunk, so the segments are the whole stream."""
    if not (segments and (model.mrope or model.two_way_images)):
        return []
    return list(mrope_positions(segments) if model.mrope else image_spans(segments))


class Tower:
    """For the native decoder. It loads when the first image comes."""

    def __init__(
        self,
        model: Architecture,
        storage: Storage,
        adapter_of: Callable[[FusedLinear], Any],
        adapted: Iterable[str],
        trained: bool,
    ) -> None:
        """`adapted` are its linear layers that have adapters, which may be `trained`."""
        assert model.vision
        self._vision, self._width, self._storage = model.vision, model.hidden_size, storage
        self._adapter_of, self._adapted = adapter_of, set(adapted)
        self.trained, self.decoding = trained and bool(self._adapted), Decoding()
        self._cache: OrderedDict[Image, Tensor] = OrderedDict()  # the least recently used first
        self._free = 0

    @cached_property
    def module(self) -> Any:
        checkpoint, linears = self._vision.checkpoint, self._vision.sizes.linears
        for name in sorted(self._adapted - set(module_names(linears))):
            raise UserError(
                f"The adapter changes {name}, which is no linear layer of the vision tower of {checkpoint.name}. "
                "Merge it with `strop export --to merged`."
            )
        adapters = {name: self._adapter_of(x) for x in linears for name in x.outputs if name in self._adapted}
        self.forget()
        return import_module("strop.models.hf.tower").load(checkpoint, adapters, self._storage)

    def forget(self) -> None:
        self._cache.clear()
        self._free = 0 if self.trained else cache_bytes()

    def stop_dropout(self) -> None:
        """For generation. Each micro-batch sets its own."""
        if self.trained:
            self._storage.noise.copy_(rng_state(0, 0))

    def expect(self, segments: Iterable[Segment]) -> None:
        """Decode the images of these, in this order, in the background."""
        self.decoding.expect((image,) for image, _ in vector_ranges(segments) if image not in self._cache)

    def __call__(self, segments: Sequence[Segment]) -> Any:
        """[tokens, hidden size], with each placeholder's vector in its row."""
        storage, ids = self._storage, np.concatenate([each.ids[each.start :] for each in segments])
        rows = torch.zeros(len(ids), self._width, dtype=storage.dtype, device=storage.device)
        if not (ranges := vector_ranges(segments)):
            return rows
        vectors = self._vectors(list(dict.fromkeys(image for image, _ in ranges)))
        indices = send(np.flatnonzero(ids < 0), storage.device)
        return rows.index_copy_(0, indices, torch.cat([vectors[image][own] for image, own in ranges]))

    def _vectors(self, images: list[Image]) -> dict[Image, Tensor]:
        found, device = {}, self._storage.device
        for image in filter(self._cache.__contains__, images):
            self._cache.move_to_end(image)
            found[image] = self._cache[image].to(device, non_blocking=True)
        missing = [image for image in images if image not in found]
        for some, inputs in self._calls(missing):
            forward = partial(self._forward, some, inputs)
            (out,) = Recomputation()(forward, torch.empty(0, device=device)) if self.trained else forward()
            found |= zip(some, out.split([image.tokens for image in some]), strict=True)
        for image in missing if not self.trained else ():
            self._keep(image, found[image])
        return found

    def _calls(self, images: list[Image]) -> Iterator[tuple[list[Image], list[dict[str, Any]]]]:
        """Images whose inputs can be joined, up to a number of tokens."""
        most, alike = TRAINED_CALL_TOKENS if self.trained else CALL_TOKENS, dict[Any, list[Any]]()
        for image, inputs in zip(images, self.decoding.take([(image,) for image in images]), strict=True):
            inputs = _unpadded(inputs)
            calls = alike.setdefault(tuple(x.shape[1:] for x in inputs.values()), [])
            if not calls or sum(each.tokens for each in calls[-1][0]) + image.tokens > most:
                calls.append(([], []))
            calls[-1][0].append(image)
            calls[-1][1].append(inputs)
        return (call for calls in alike.values() for call in calls)

    def _forward(self, images: list[Image], inputs: list[dict[str, Any]], *_: Tensor) -> tuple[Tensor]:
        features, device = self.module.get_image_features, self._storage.device
        joined = {
            key: torch.cat([torch.from_numpy(each[key]).to(device, non_blocking=True) for each in inputs])
            for key in inputs[0].keys() & inspect.signature(features).parameters.keys()
        }
        with sdpa_kernel(WITHOUT_CUDNN):
            out = torch.cat([x.flatten(0, -2) for x in features(**joined, return_dict=True).pooler_output])
        if out.shape != (sum(image.tokens for image in images), self._width):
            name = self._vision.checkpoint.name
            raise UserError(f"The processor's settings do not fit the vision tower of {name}. Use the model's own.")
        return (out.to(self._storage.dtype),)

    def _keep(self, image: Image, vectors: Tensor) -> None:
        self._cache[image], self._free = vectors.to("cpu", copy=True), self._free - vectors.nbytes
        while self._free < 0:
            self._free += self._cache.popitem(last=False)[1].nbytes


def _unpadded(inputs: dict[str, Any]) -> dict[str, Any]:
    """Gemma 4's processor pads an image's patches. Without those its attention needs no mask, and is far faster."""
    if (positions := inputs.get("image_position_ids")) is None:
        return inputs
    patches = np.count_nonzero(positions[0, :, 0] >= 0)
    return {"pixel_values": inputs["pixel_values"][:, :patches], "image_position_ids": positions[:, :patches]}


class AttachedTower(Tower):
    """For a model that runs in transformers. That calls the tower itself, on one sequence's images at a time."""

    def expect(self, segments: Iterable[Segment]) -> None:
        self.decoding.expect(filter(None, (each.reached for each in segments)))

    def __call__(self, segments: Sequence[Segment]) -> Any:
        """What gives the keywords of a model's `forward`, from that model and the sequence's ids; or None."""
        if not (images := segments[0].reached):
            return None
        (inputs,) = self.decoding.take([images])

        def keywords(model: Any, ids: Tensor) -> dict[str, Any]:
            for name, child in self.module.named_children():
                setattr(model.base_model, name, child.eval())
            return processor_of(images[0].processor).keywords(inputs, ids)

        return keywords


def transformers_inputs(model: Any, segment: Segment, tower: Tower | None) -> dict[str, Any]:
    """The keywords of a transformers model for one sequence. `tower` is an `AttachedTower`."""
    ids = torch.tensor(segment.ids[None], dtype=torch.int64, device=model.device)
    keywords = tower([segment]) if tower else None
    return keywords(model, ids) if keywords else {"input_ids": ids}
