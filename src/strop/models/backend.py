"""What the rest of strop knows of a model, whichever code builds and runs it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from importlib import import_module
from types import MappingProxyType
from typing import Any, Literal, Protocol

from torch import Tensor

from strop.job import UserError
from strop.job.resolved import ResolvedPlan
from strop.kernels.layout import Layout
from strop.kernels.loss import Head
from strop.models.architecture import Architecture
from strop.models.checkpoint import Checkpoint
from strop.models.language import LanguageModel
from strop.models.parameters import Parameters
from strop.models.peft.lora import Adapters, saved_adapter
from strop.models.peft.reading import SavedAdapter, read_adapter
from strop.models.recompute import Offload
from strop.models.storage import Storage
from strop.models.tower import AttachedTower, Tower
from strop.models.vision import in_vision

Feature = Literal["lora", "shard", "share", "offload", "chat", "transformers", "prompts", "full fp8"]


class Network(Protocol):
    """A model's layers and head, with their weights on the device."""

    @property
    def head(self) -> Head: ...

    @property
    def weight_bytes(self) -> int: ...

    def embed(self, ids: Tensor, images: Any = None, /) -> list[Tensor]:
        """The inputs of `__call__`, from ids and the tower's output. No CUDA graph holds this: it may read the host."""

    def __call__(self, embedded: Sequence[Tensor], layout: Layout, recomputed: int, offload: Offload, /) -> Tensor:
        """What the head reads. The first `recomputed` layers keep only their inputs; with `offload`, on the host."""

    def language_model(self) -> LanguageModel:
        """The same weights, for the generator."""


class Backend(ABC):
    description = "on strop's own decoder"
    attention_kernels: tuple[str, ...] = ("cudnn", "triton", "plain")
    tower_class = Tower
    draws_noise = False  # whether a forward pass draws random numbers, even with no --dropout
    noise_by_token = False  # whether those depend on the token alone, and not on its micro-batch
    # For each feature that it lacks, what follows the model's name in the refusal.
    unsupported: Mapping[Feature, str] = MappingProxyType({})

    def __init__(self, checkpoint: Checkpoint, architecture: Architecture) -> None:
        self.checkpoint, self.architecture = checkpoint, architecture

    @cached_property
    def adapter(self) -> SavedAdapter | None:
        return read_adapter(self.checkpoint.adapter, self.architecture) if self.checkpoint.adapter else None

    def require(self, feature: Feature) -> None:
        if feature in self.unsupported:
            raise UserError(f"{self.checkpoint.name} {self.unsupported[feature]}")

    def split(self, lengths: Sequence[int]) -> list[int]:
        """How many of these sequences, longest first, go into each forward pass."""
        return [len(lengths)]

    def load_frozen(self, adapters: Adapters, storage: Storage) -> Network:
        raise NotImplementedError

    @abstractmethod
    def load_trainable(self, seed: int, storage: Storage) -> tuple[Network, Parameters]:
        """With every weight trained. Where the checkpoint is a bare config, they are drawn from `seed`."""

    @abstractmethod
    def miniature(self) -> "Backend":
        """A tiny model with random weights that runs the same kernels."""

    def generates(self) -> bool:
        """Whether what it loads for training can generate all that the checkpoint can."""
        return False

    def load_for_generation(self, storage: Storage) -> LanguageModel:
        """With the checkpoint's adapter, and nothing that only training needs."""
        loaded = import_module("strop.models.hf.inference").load(self, storage)
        model = import_module("strop.models.hf.generation").TransformersModel(loaded)
        model.tower = self.saved_tower(storage, AttachedTower)
        return model

    def saved_tower(self, storage: Storage, kind: type[Tower], adapted: bool = True) -> Tower | None:
        """With the checkpoint's adapter, which is only read."""
        updates = self.adapter.updates if self.adapter and adapted else {}
        adapter_of, names = partial(saved_adapter, updates, storage), filter(in_vision, updates)
        return kind(self.architecture, storage, adapter_of, names, False) if self.architecture.vision else None

    def memory(self, resolved: ResolvedPlan, itemsize: int) -> dict[str, int]:
        """The parts of the planner's estimate in which it differs from the native decoder."""
        return {}

    def layer_costs(self, resolved: ResolvedPlan, itemsize: int, lengths: Sequence[int]) -> tuple[float, float] | None:
        """Likewise for time: the 16-bit operations and the bytes moved in all layers, forward and backward."""
        return None
