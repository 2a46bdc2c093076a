"""A transformers model behind the native decoder's interface, with strop's loss in place of its head.

Sequences are never packed, since no check could show that for every model nothing leaks between them. They go as rows,
padded at the end, where a causal model cannot see the padding.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from strop.job import UserError
from strop.kernels.dropout import rng_state
from strop.kernels.fp8_rows import no_fp8_inputs
from strop.kernels.layout import Layout
from strop.kernels.loss import Head
from strop.models.hf.generation import TransformersModel
from strop.models.language import LanguageModel
from strop.models.recompute import Offload
from strop.models.storage import Storage


class _StandInHead(nn.Module):
    """Records the final hidden states, and returns a few fixed logits that reveal any scale or cap."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias, self.read = head.weight, head.bias, list[Tensor]()
        self.generating = False

    def forward(self, x: Tensor) -> Tensor:
        if self.generating:
            return nn.functional.linear(x, self.weight, self.bias)
        self.read.append(x)
        return self.logits(x.device).expand(*x.shape[:-1], -1).clone()

    @staticmethod
    def logits(device: torch.device) -> Tensor:
        return 4.0 ** torch.arange(-6, 14, device=device)


@dataclass(frozen=True)
class TransformersNetwork:
    model: Any
    layers: list[Any]
    storage: Storage
    head: Head
    weight_bytes: int

    def embed(self, ids: Tensor, images: Any = None) -> list[Any]:
        return [ids.to(self.storage.device, non_blocking=True), images]

    def __call__(self, ids: Sequence[Any], layout: Layout, recomputed: int, offload: Offload) -> Tensor:
        self.model.train(torch.is_grad_enabled() and self.storage.own_dropout)
        device, batch = ids[0].device, nn.utils.rnn.pad_sequence(list(ids[0].split(layout.lengths)), batch_first=True)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(int(self.storage.noise[0]))  # so that the model's own dropout repeats in a resumed run
            hidden, _ = self.run(batch, recomputed, ids[1])
        rows = [row[:length] for row, length in zip(hidden, layout.lengths, strict=True)]
        return torch.cat(rows).to(self.head.weight.dtype)

    def language_model(self) -> LanguageModel:
        return TransformersModel(self.model, self._generating)

    @contextmanager
    def _generating(self) -> Iterator[None]:
        head = self.model.eval().get_output_embeddings()
        self.storage.noise.copy_(rng_state(0, 0))  # no dropout; each micro-batch sets its own
        for layer in self.layers:
            vars(layer).pop("forward", None)
        head.generating = True
        try:
            with no_fp8_inputs():
                yield
        finally:
            head.generating = False

    def run(self, batch: Tensor, recomputed: int = 0, images: Any = None) -> tuple[Tensor, Tensor]:
        """The final hidden states, and the stand-in's logits after the model's post-processing."""
        for index, layer in enumerate(self.layers):
            # transformers' own switch for recomputation changes from release to release, and some models lack it.
            forward: Callable[..., Any] = partial(type(layer).forward, layer)
            if index < recomputed:
                forward = partial(checkpoint, forward, use_reentrant=False)
            if self.storage.sharding:
                forward = partial(self.storage.sharding.run_layer, index, forward)
            layer.forward = forward
        inputs = images(self.model, batch) if images else {"input_ids": batch}
        logits = self.model(**inputs, attention_mask=torch.ones_like(batch), use_cache=False).logits
        return self.model.get_output_embeddings().read.pop(), logits


def network_of(model: Any, layers: list[Any], storage: Storage, weight_bytes: int, name: str) -> TransformersNetwork:
    linear = model.get_output_embeddings()
    model.set_output_embeddings(_StandInHead(linear))
    head = Head(linear.weight.data, gradient=linear.weight.grad)
    if linear.bias is not None:
        head = replace(head, bias=linear.bias.data, bias_gradient=linear.bias.grad)
    network = TransformersNetwork(model.eval(), layers, storage, head, weight_bytes)
    return replace(network, head=_probed(network, name))


@torch.no_grad()
def _probed(network: TransformersNetwork, name: str) -> Head:
    """The head with whatever scale and cap the model puts on its logits, having checked that the model is causal."""
    device, sharding = network.storage.device, network.storage.sharding
    # Two rows of one batch, so that they are rounded alike.
    run = partial(network.run, torch.tensor([[5, 6, 7, 8, 9, 10], [5, 6, 7, 11, 12, 13]], device=device))
    try:
        hidden, logits = sharding(run) if sharding else run()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model's own code may raise anything
        raise UserError(f"{name} does not run with strop's linear layers ({error!r:.200}).") from None
    first, second = hidden.float()
    if (first[:3] - second[:3]).norm() > 0.01 * (first[3:] - second[3:]).norm():
        raise UserError(f"In {name}, tokens see those after them. Give a causal language model.")
    given, taken = _StandInHead.logits(device), logits[0, 0].float()
    scale, saturates = (taken[0] / given[0]).item(), taken[-1] < 2 * taken[-2]
    cap = taken[-1].item() if saturates else None
    expected = cap * torch.tanh(given * scale / cap) if cap else given * scale
    if taken.shape != given.shape or not torch.allclose(taken, expected, rtol=1e-4):
        raise UserError(f"{name} does more to its logits than scale or cap them, which strop's loss cannot follow.")
    return replace(network.head, scale=scale, cap=cap)
