"""A model that generates: transformers' own, with strop's linear layers where it is quantised or adapted."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from strop.job import UserError
from strop.job.source import fetch
from strop.kernels.adapter import Adapter
from strop.kernels.frozen import Dense, FourBit
from strop.models.checkpoint import Checkpoint, Tensors
from strop.models.decoder import Linear
from strop.models.families import EMBEDDING, HEAD, architecture
from strop.models.formats import pack
from strop.models.loading import Storage

_OWN_BASE = "Name the model that it was trained on in its adapter_config.json."


@dataclass(frozen=True)
class Update:
    """What an adapter adds to one matrix: scale * b @ a."""

    a: Tensor
    b: Tensor
    scale: float


class _Projection(nn.Module):
    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def load(checkpoint: Checkpoint, updates: Mapping[str, Update], storage: Storage) -> Any:
    tensors = Tensors(checkpoint.name)  # fetches the weights, and names a file that is missing or damaged
    if checkpoint.config.get("quantization_config"):
        raise UserError(f"{checkpoint.name} is quantised already. Give the model that it was made from.")
    model = _dense(checkpoint.name, storage) if storage.weights == "bf16" else _four_bit(checkpoint, tensors, storage)
    modules = dict(model.named_modules())
    for name, update in updates.items():
        module = modules.get(name)
        if isinstance(module, _Projection) and isinstance(weight := module.linear.weight, FourBit):
            linear, shape = module.linear, weight.parts[0].shape
        elif isinstance(module, nn.Linear):
            linear, shape = (
                Linear(Dense(module.weight.data), module.bias, None),
                (module.out_features, module.in_features),
            )
        else:
            raise UserError(f"The adapter changes {name}, which is no linear layer of {checkpoint.name}. {_OWN_BASE}")
        if (len(update.b), update.a.shape[1]) != shape:
            raise UserError(f"The adapter's {name} has another shape than that of {checkpoint.name}. {_OWN_BASE}")
        a, b = (each.to(storage.device, storage.dtype) for each in (update.a, update.b))
        model.set_submodule(name, _Projection(replace(linear, adapter=Adapter(a, b, ((0, len(b)),), update.scale))))
    return model.eval().requires_grad_(False)


def _dense(name: str, storage: Storage) -> Any:
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            fetch(name, ["config.json"]),
            dtype=storage.dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:  # the loaders raise all kinds
        reason = " ".join(str(error).split())
        raise UserError(f"transformers cannot load {name} ({reason:.300}). Give a causal language model.") from None
    finally:
        if bars:
            transformers.logging.enable_progress_bar()
    if missing := report["missing_keys"]:
        raise UserError(f"{name} lacks the tensor {min(missing)}. Fetch or save the whole checkpoint again.")
    return model.to(storage.device)


def _four_bit(checkpoint: Checkpoint, tensors: Tensors, storage: Storage) -> Any:
    """Built with no weights, and filled tensor by tensor, so that the 16-bit model is never held."""
    layout, device = architecture(checkpoint.config, checkpoint.name), storage.device
    # As in transformers: a tied checkpoint holds the shared matrix under either name, or two that are both used.
    stored = [key for key in (EMBEDDING, HEAD) if key in tensors.shapes or not layout.tied] or [EMBEDDING]
    shapes = layout.shapes()
    shapes |= dict.fromkeys(stored, shapes.pop(EMBEDDING))
    tensors.require(shapes)
    config = transformers.AutoConfig.from_pretrained(fetch(checkpoint.name, ["config.json"]), trust_remote_code=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=storage.dtype)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)  # its table is in no checkpoint

    def read(key: str) -> Tensor:
        return tensors[key].to(device, storage.dtype)

    for joined in layout.all_linears():
        for name in joined.outputs:
            weight = FourBit((pack(tensors[f"{name}.weight"].to(device), storage.weights),), storage.dtype)
            model.set_submodule(name, _Projection(Linear(weight, read(f"{name}.bias") if joined.bias else None, None)))
    ends = [read(key) for key in stored]
    rest = {key: read(key) for key in model.state_dict().keys() - {EMBEDDING, HEAD}}
    model.load_state_dict(rest | {EMBEDDING: ends[0], HEAD: ends[-1]}, assign=True)
    return model


def drop_adapters(model: Any) -> None:
    for module in model.modules():
        if isinstance(module, _Projection):
            module.linear = replace(module.linear, adapter=None)


class _Streamer:
    """transformers' protocol: `put` gets the prompt, and then each new token."""

    def __init__(self, on_token: Callable[[int], None]) -> None:
        self._on_token, self._prompted = on_token, False

    def put(self, ids: Tensor) -> None:
        if self._prompted:
            self._on_token(int(ids.item()))
        self._prompted = True

    def end(self) -> None:
        pass


def generate(model: Any, prompt: list[int], most: int, on_token: Callable[[int], None] = lambda _: None) -> list[int]:
    """Up to `most` tokens after `prompt`, as `model.generation_config` says. A stop token is the last of them."""
    ids = torch.tensor([prompt], device=model.device)
    whole = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=most, streamer=_Streamer(on_token))
    return whole[0, len(prompt) :].tolist()
