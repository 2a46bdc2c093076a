"""What a PEFT adapter adds to each matrix of its base model."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from strop.job import UserError
from strop.job.source import read_json
from strop.models.checkpoint import open_safetensors

_KEY = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_LACKING = ("use_dora", "modules_to_save", "rank_pattern", "alpha_pattern", "lora_bias", "trainable_token_indices")


@dataclass(frozen=True)
class Update:
    """The matrix, as [outputs, inputs], gains scale * b @ a."""

    a: Tensor
    b: Tensor
    scale: float


def read_updates(folder: Path) -> dict[str, Update]:
    """By the module's full name."""
    config, path = read_json(folder / "adapter_config.json"), folder / "adapter_model.safetensors"
    if lacking := next((key for key in _LACKING if config.get(key)), None):
        raise UserError(f"{folder} sets {lacking}, which strop does not implement. Merge it with PEFT first.")
    scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])
    with open_safetensors(path) as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is no dict)
    updates = {}
    for key in tensors:
        if not (match := _KEY.fullmatch(key)):
            raise UserError(f"{path} holds {key}, which is no LoRA matrix of a linear layer. Merge it with PEFT first.")
        a, b = (tensors.get(f"base_model.model.{match[1]}.lora_{side}.weight") for side in "AB")
        if a is None or b is None or not (a.ndim == b.ndim == 2 and len(a) == b.shape[1] == config["r"]):
            raise UserError(f"{path} lacks a pair of matrices of rank {config['r']} for {match[1]}. Save it again.")
        if not (a.isfinite().all() and b.isfinite().all()):
            raise UserError(f"{path} holds infinite or NaN values for {match[1]}. Use an earlier checkpoint.")
        updates[match[1]] = Update(a, b, scale)
    if not updates:
        raise UserError(f"{path} holds no tensors. Save the adapter again.")
    return updates
