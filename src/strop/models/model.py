"""A checkpoint on its device, with what a job trains of it. It needs no trainer or optimiser."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from torch import Tensor

from strop.images.image import Segment
from strop.job import Job, UserError
from strop.kernels.dropout import rng_state, step_key
from strop.kernels.layout import Layout
from strop.models.backend import Backend
from strop.models.language import LanguageModel
from strop.models.native.decoder import Decoder
from strop.models.native.mixers import Context
from strop.models.native.usage import ExpertUsage
from strop.models.parameters import Parameters
from strop.models.peft.lora import Adapters
from strop.models.recompute import Offload
from strop.models.storage import Storage
from strop.models.vision import in_vision


class Model:
    def __init__(self, job: Job, backend: Backend, storage: Storage) -> None:
        """`job` must suit the checkpoint: see `suited`."""
        if backend.architecture.experts:
            storage = replace(storage, usage=ExpertUsage(backend.architecture, storage.device, job.method == "full"))
        self.job, self.backend, self.storage = job, backend, storage
        self.parameters: Parameters
        if job.method == "full":
            self.network, self.parameters = backend.load_trainable(job.seed, storage)
            self.tower = backend.saved_tower(storage, backend.tower_class)
        else:
            self.parameters = adapters = Adapters(job, backend.architecture, storage, backend.adapter)
            self.network = backend.load_frozen(adapters, storage)
            model, names = backend.architecture, filter(in_vision, adapters.by_projection)
            self.tower = backend.tower_class(model, storage, adapters.of, names, True) if model.vision else None
        if self.tower and self.tower.trained:
            _ = self.tower.module  # DoRA's magnitudes start from its weights

    def embed(self, ids: Tensor, segments: Sequence[Segment] = ()) -> list[Tensor]:
        """`segments` are the same tokens, where they may have images."""
        return self.network.embed(ids, self.tower(segments)) if self.tower and segments else self.network.embed(ids)

    def __call__(self, embedded: Sequence[Tensor], layout: Layout, recomputed: int, offload: Offload) -> Tensor:
        """What the head reads, from what `embed` gave."""
        run = partial(self.network, embedded, layout, recomputed, offload)
        return self.storage.sharding(run) if self.storage.sharding else run()

    def part(
        self, layers: range, carried: Sequence[Tensor], embedded: Sequence[Tensor], context: Context, recomputed: int,
        offload: Offload,
    ) -> list[Tensor]:  # fmt: skip
        """`Decoder.part`, which only the native decoder has."""
        return cast(Decoder, self.network).part(layers, carried, embedded, context, recomputed, offload)

    def language_model(self) -> LanguageModel:
        """For the generator, on these very weights and adapters."""
        if self.storage.sharding:
            raise UserError("A sharded model cannot generate. Leave --shard out.")
        model = self.network.language_model()
        model.tower = self.tower
        return model

    def seed(self, step: int, micro_batch: int, training: bool) -> None:
        """Set the key from which the next forward pass draws its dropout, and any noise of the backend's own."""
        if self.job.dropout or self.backend.draws_noise:
            key = step_key(self.job.seed, step, 0 if self.backend.noise_by_token else micro_batch)
            self.storage.noise.copy_(rng_state(key, self.job.dropout, training), non_blocking=True)

    def offload_embeddings(self) -> None:
        if isinstance(self.network, Decoder):
            self.network = replace(self.network, embed=self.network.embed.on_host(self.network.head.weight))
