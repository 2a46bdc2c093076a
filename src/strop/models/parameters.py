"""All of a model's weights as one flat fp32 vector, which the optimiser updates at once.

The model reads a copy in the arithmetic's type. The vector keeps the updates that are too small for that copy to show.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import prod

import torch
from torch import Tensor

from strop.kernels.adamw import BLOCK
from strop.kernels.dropout import noise_for
from strop.kernels.launch import blocks
from strop.kernels.learned import Learned
from strop.models.loading import Storage

Shapes = Mapping[str, tuple[int, ...]]


class Parameters:
    file = "model.safetensors"

    def __init__(
        self,
        shapes: Shapes,
        storage: Storage,
        tables: Collection[str],
        joined: Sequence[Sequence[str]] = (),
        exact: Collection[str] = (),
    ) -> None:
        """Matrices take weight decay, but for the `tables` of tokens. Each of `joined` lies together, as one matrix.

        The model reads those that are `exact` in fp32.
        """
        self.shapes, self.exact = shapes, set(exact)
        together = {key for keys in joined for key in keys}
        groups = [*joined, *([key] for key in shapes if key not in together)]
        spared = [keys for keys in groups if len(shapes[keys[0]]) < 2 or keys[0] in tables]
        # Each group starts a block of the optimiser's, so that what is stored of one does not depend on the others.
        self.starts: dict[str, int] = {}
        self.groups: dict[str, slice] = {}
        end = self.decayed = 0
        for keys in sorted(groups, key=spared.__contains__):
            for key in keys:
                self.starts[key], end = end, end + prod(shapes[key])
            self.groups[keys[0]] = slice(self.starts[keys[0]], end := blocks(end, BLOCK) * BLOCK)
            self.decayed = self.decayed if keys in spared else end

        self.values = torch.zeros(end, device=storage.device)
        self.gradients = torch.zeros_like(self.values)
        self.copy = None if storage.dtype == torch.float32 else torch.zeros_like(self.values, dtype=storage.dtype)
        self.noise = noise_for(0, 0).to(storage.device)
        # What is published beside the weights, and under which names the checkpoint had these.
        self.untrained: Callable[[], dict[str, Tensor]] = dict
        self.in_files: Mapping[str, str] = {}
        # Called when the values have changed, to renew whatever the model derives from them.
        self.followers: list[Callable[[], None]] = []

    @property
    def count(self) -> int:
        return sum(map(prod, self.shapes.values()))

    @property
    def weight_bytes(self) -> int:
        return self.count * (self.values if self.copy is None else self.copy).itemsize

    def fill(self, read: Callable[[str], Tensor]) -> None:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda key: self._view(self.values, key).copy_(read(key)), self.shapes))
        self.restored()

    def restored(self) -> None:
        if self.copy is not None:
            self.copy.copy_(self.values)
        self.stepped()

    def stepped(self) -> None:
        for follow in self.followers:
            follow()

    def leaf(self, key: str) -> Tensor:
        """The tensor as the model reads it. Autograd adds its gradient to `gradients`."""
        leaf = self._read(key).data.requires_grad_()
        leaf.grad_dtype = torch.float32
        leaf.grad = self._view(self.gradients, key)
        return leaf

    def learned(self, keys: Sequence[str]) -> Learned:
        """One of the `joined`."""
        shape = sum(self.shapes[key][0] for key in keys), self.shapes[keys[0]][1]
        values = self.values if self.copy is None else self.copy
        return Learned(*(self._view(flat, keys[0], shape) for flat in (values, self.gradients)))

    def named(self, flat: Tensor | None = None) -> dict[str, Tensor]:
        """Views of `values`, or of a vector laid out like it."""
        return {key: self._view(self.values if flat is None else flat, key) for key in self.shapes}

    def named_blocks(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of a vector with an entry for each block of `values`."""
        return {key: flat[span.start // BLOCK : span.stop // BLOCK] for key, span in self.groups.items()}

    def published(self) -> dict[str, Tensor]:
        """The checkpoint: every weight just as training read it."""
        return self.untrained() | {self.in_files.get(key, key): self._read(key) for key in self.shapes}

    def _read(self, key: str) -> Tensor:
        return self._view(self.values if self.copy is None or key in self.exact else self.copy, key)

    def _view(self, flat: Tensor, key: str, shape: tuple[int, ...] | None = None) -> Tensor:
        shape = shape or self.shapes[key]
        return flat[self.starts[key] : self.starts[key] + prod(shape)].view(shape)
