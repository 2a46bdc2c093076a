"""transformers' own vision tower and projector, without the text model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from strop.kernels.adapter import Adapter
from strop.kernels.heads import Heads, split_heads
from strop.models.architecture import FusedLinear
from strop.models.checkpoint import Checkpoint
from strop.models.hf import building
from strop.models.storage import Storage
from strop.models.vision import TowerSizes, in_vision


def sizes(checkpoint: Checkpoint) -> TowerSizes:
    model = building.skeleton(checkpoint)
    whole, own = model.config, model.config.vision_config
    linears = [
        FusedLinear(module.in_features, {name: module.out_features}, module.bias is not None)
        for name, module in model.named_modules()
        if type(module) is nn.Linear and in_vision(name)
    ]

    def setting(*names: str) -> int:
        return next((getattr(x, name) for name in names for x in (own, whole) if getattr(x, name, None)), 1)

    return TowerSizes(
        tuple(linears),
        sum(x.numel() for name, x in model.named_parameters() if in_vision(name)),
        layers=setting("num_hidden_layers", "depth"),
        hidden_size=setting("hidden_size"),
        intermediate_size=setting("intermediate_size"),
        patches=setting("pooling_kernel_size", "spatial_merge_size", "scale_factor") ** 2,
        tile_patches=(own.image_size // own.patch_size) ** 2 if hasattr(own, "image_size") else 2**30,
    )


def load(checkpoint: Checkpoint, adapters: Mapping[str, Adapter], storage: Storage) -> Any:
    """The model under the head, in which all but the vision modules are None. They are never quantised."""
    tensors, empty = checkpoint.tensors(), building.skeleton(checkpoint)
    placeholder, tied = torch.tensor(torch.nan, dtype=storage.dtype), empty.all_tied_weights_keys
    weights = {
        key: placeholder.expand(x.shape) for key, x in empty.state_dict().items() if not (in_vision(key) or key in tied)
    }
    weights |= {key: tensors[key] for key in tensors.shapes if in_vision(key)}
    model = building.from_weights(type(empty), None, empty.config, tensors, state_dict=weights, dtype=storage.dtype)
    building.replace_linears(model, tensors, adapters, replace(storage, weights="bf16", fold=False, sharding=None))
    for name, _ in list(model.base_model.named_children()):
        if not in_vision(name):
            setattr(model.base_model, name, None)
    if model.config.model_type == "gemma4":
        _speed_up_gemma4(model.base_model.vision_tower)
    return model.base_model.requires_grad_(False).eval().to(storage.device)


def _speed_up_gemma4(tower: Any) -> None:
    """Each of its norms is several passes in fp32, and a clamp is vectorised only if its bounds are numbers."""
    for name, module in list(tower.named_modules()):
        if type(module).__name__ == "Gemma4RMSNorm":
            tower.set_submodule(name, _FusedNorm(getattr(module, "weight", None), tower.config.rms_norm_eps))
        for bound in ("input_min", "input_max", "output_min", "output_max"):
            if bound in module._buffers:
                setattr(module, bound, module._buffers.pop(bound).item())


class _FusedNorm(nn.Module):
    def __init__(self, weight: nn.Parameter | None, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = weight, eps

    def forward(self, x: Tensor) -> Tensor:
        weight = x.new_ones(x.shape[-1]) if self.weight is None else self.weight
        (y,) = split_heads(x.flatten(0, -2), (Heads(0, 1, weight),), len(weight), x.new_empty(0, len(weight)), self.eps)
        return y.view_as(x)
