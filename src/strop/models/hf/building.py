"""A model that transformers builds, with strop's linear layers put in, for what the native decoder cannot run."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import conversion_mapping, core_model_loading

from strop.job import UserError
from strop.job.source import trusts_remote_code
from strop.kernels.adapter import Adapter
from strop.kernels.linear import base_weight
from strop.models.architecture import Config, FusedLinear, module_names
from strop.models.checkpoint import Checkpoint, Tensors, in_a_tower
from strop.models.hf.linears import left_alone, matrix_of
from strop.models.native.decoder import Linear
from strop.models.storage import Storage

POSITIONS = r"pos|wpe"  # in the name of a table of learned positions


class Projection(nn.Module):
    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self.linear, self.bias = linear, linear.bias

    @property
    def weight(self) -> Tensor:
        """Without the adapter, as PEFT's layers give it. Some models ask for it to learn its dtype."""
        return base_weight(self.linear.weight)

    def forward(self, x: Tensor) -> Tensor:
        y, adapter = self.linear(x.flatten(0, -2).contiguous()).unflatten(0, x.shape[:-1]), self.linear.adapter
        # DoRA saves its output for the backward pass, and some models change theirs in place.
        return y.clone() if adapter and adapter.magnitude is not None and y.requires_grad else y


class _OnHost(nn.Module):
    """A table that stays mapped from its file, as it may have while training."""

    def __init__(self, table: nn.Embedding, dtype: torch.dtype) -> None:
        super().__init__()
        self.look_up, self.dtype = table.forward, dtype  # no submodule, which would move with the model

    def forward(self, ids: Tensor) -> Tensor:
        return self.look_up(ids.cpu()).to(ids.device, self.dtype)


def skeleton(checkpoint: Checkpoint) -> Any:
    """The model on the meta device."""
    settings = _settings(checkpoint)
    with _loading(checkpoint.name), torch.device("meta"):
        return _builder(checkpoint.config, settings).from_config(settings, trust_remote_code=trusts_remote_code())


def from_scratch(checkpoint: Checkpoint, seed: int) -> Any:
    """The model with the random weights that transformers starts it from."""
    settings = _settings(checkpoint)
    with _loading(checkpoint.name), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        options = {"dtype": torch.float32, "trust_remote_code": trusts_remote_code()}
        return _builder(checkpoint.config, settings).from_config(settings, **options)


def non_text_tensors(tensors: Tensors) -> dict[str, Tensor]:
    return {key: tensors[key] for key in tensors.shapes if in_a_tower(key)}


def pretrained(checkpoint: Checkpoint, tensors: Tensors) -> Any:
    """The model in the type that it was saved in, so that its weights stay mapped from their files until `move`."""
    dtype = tensors[max(tensors.shapes, key=lambda key: prod(tensors.shapes[key]))].dtype
    options: dict[str, Any] = {"dtype": dtype}
    settings = _settings(checkpoint)
    if tensors.quantised or tensors.changes:  # transformers would hand the first to bitsandbytes
        empty = skeleton(checkpoint)
        # `replace_linears` takes these from the files as they are, so they are never expanded.
        packed = {_four_bit_key(tensors, name) for name in module_names(projections(empty))}
        placeholder = torch.tensor(torch.nan, dtype=dtype)
        weights = {k: placeholder.expand(shape) if k in packed else tensors[k] for k, shape in tensors.shapes.items()}
        builder, folder, options = type(empty), None, options | {"state_dict": weights}
    else:
        options |= {"use_safetensors": True, "trust_remote_code": trusts_remote_code()}
        builder, folder = _builder(checkpoint.config, settings), checkpoint.files(["config.json"])
    model = from_weights(builder, folder, settings, tensors, **options)
    if "text_config" in checkpoint.config:
        for name, child in list(model.base_model.named_children()):
            if in_a_tower(name) and model.get_decoder() not in child.modules():
                setattr(model.base_model, name, None)
    return model.requires_grad_(False)


def from_weights(builder: Any, folder: Path | None, settings: Any, tensors: Tensors, **options: Any) -> Any:
    """`from_pretrained`, with every tensor accounted for."""
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    with _loading(tensors.name):
        model, report = builder.from_pretrained(folder, config=settings, **options)
    if missing := report["missing_keys"]:
        raise tensors.missing(min(missing))
    for key, stored, wanted in report["mismatched_keys"]:
        raise tensors.misshapen(key, stored, wanted)
    for key in sorted(report["unexpected_keys"]):
        if re.search(r"\.\d+\..*(weight|scale)", key) and not in_a_tower(key):
            raise tensors.unexpected(key)
    return model


def file_keys(model: Any, tensors: Tensors) -> dict[str, str]:
    """The key in the files of each of the model's tensors that transformers loads as it is, renamed or not."""
    transforms, own = conversion_mapping.get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in transforms if isinstance(each, core_model_loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, core_model_loading.WeightConverter)]
    keys = {}
    for key in sorted(tensors.shapes, key=core_model_loading.dot_natural_key):  # in the order of loading
        name, converted = core_model_loading.rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name not in own and key in own:
            keys[key] = key
        elif name in own and not converted:
            keys[name] = key
    return keys


def _four_bit_key(tensors: Tensors, module: str) -> str | None:
    """Its weight's key, if that is stored in four bits. Files may have another prefix than the modules have."""
    ending = re.sub(r"^.*?(?=\.\d+\.)", "", f"{module}.weight")
    keys = [key for key, each in tensors.quantised.items() if each.state and key.endswith(ending)]
    keys = [key for key in keys if not in_a_tower(key)]
    return keys[0] if len(keys) == 1 else None


def blocks(model: Any) -> dict[str, nn.Module]:
    """The text model's layers, by name."""
    lists = [each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList)]
    layers: Any = max(lists, key=lambda each: sum(x.numel() for x in each.parameters()), default=[])
    return {name: module for name, module in model.named_modules() if any(module is layer for layer in layers)}


def projections(model: Any) -> list[FusedLinear]:
    """The blocks' linear layers that strop replaces with its own."""
    layers = blocks(model)
    spared = left_alone(layers, model.get_decoder())
    return [
        FusedLinear(weight.shape[1], {name: len(weight)}, module.bias is not None, spared)
        for prefix, block in layers.items()
        for name, module in block.named_modules(prefix=prefix)
        if name not in spared and (weight := matrix_of(module)) is not None
    ]


def replace_linears(model: Any, tensors: Tensors, adapters: Mapping[str, Adapter | None], storage: Storage) -> None:
    """Replace the layers named in `adapters` with strop's, one by one, so VRAM never holds them all unquantised."""
    for name, adapter in adapters.items():
        module = model.get_submodule(name)
        part: Any = tensors.packed(_four_bit_key(tensors, name) or "", storage.device) or matrix_of(module)
        bias = None if module.bias is None else module.bias.data.to(storage.device, storage.dtype)
        model.set_submodule(name, Projection(Linear(storage.frozen([part], adapter), bias, adapter)))


def cast(tensors: Iterable[Tensor], stored: torch.dtype, storage: Storage) -> None:
    """To the GPU, in place. Those that are not of the `stored` type are what transformers keeps in fp32."""
    for tensor in tensors:
        tensor.data = tensor.data.to(storage.device, storage.dtype if tensor.dtype == stored else None)


def move(model: Any, storage: Storage) -> Any:
    """The rest of the model to the GPU, in the job's dtype."""
    decoder, first = model.get_decoder(), model.get_input_embeddings().weight
    for name, table in list(decoder.named_children()):
        large = isinstance(table, nn.Embedding) and table.weight.numel() > first.numel()  # Gemma's, for each layer
        if large and not re.search(POSITIONS, name):  # whose tables take other arguments
            setattr(decoder, name, _OnHost(table, storage.dtype))
    cast(model.state_dict(keep_vars=True).values(), first.dtype, storage)  # which leaves out tables such as rope's
    model.config.dtype = storage.dtype
    return model.to(storage.device)


def _settings(checkpoint: Checkpoint) -> Any:
    changes, name = checkpoint.embedding_changes, checkpoint.name
    config = changes.config(checkpoint.config) if changes else checkpoint.config
    family = config.get("model_type")
    if family == "mistral" and "layer_types" in config:  # as AutoConfig reads it
        config = config | {"model_type": (family := "ministral")}
    if config.get("auto_map") and str(family) not in transformers.CONFIG_MAPPING:
        if not trusts_remote_code():
            raise UserError(f"{name} runs code of its own. If you trust it, set STROP_TRUST_REMOTE_CODE=1.")
        folder = checkpoint.files(["*.py"])
        with _loading(name):
            settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    else:
        config = {key: _with_floats(value) for key, value in config.items()}
        with _loading(name):
            settings = transformers.CONFIG_MAPPING[family].from_dict(config)
    vars(settings).pop("quantization_config", None)
    return settings


def _with_floats(value: Any) -> Any:
    """transformers saves a float that JSON lacks as {"__float__": "Infinity"}."""

    def decoded(item: dict[str, Any]) -> Any:
        tagged = len(item) == 1 and item.get("__float__") in ("Infinity", "-Infinity", "NaN")
        return float(item["__float__"]) if tagged else item

    # Other values are not copied: transformers fills in nested defaults, and a run's digest of its model includes them.
    return json.loads(json.dumps(value), object_hook=decoded) if "__float__" in repr(value) else value


def is_multimodal(config: Config, settings: Any) -> bool:
    return "text_config" in config and type(settings) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _builder(config: Config, settings: Any) -> Any:
    """The checkpoint's own class, whose names its adapters must have: for text and images, the one with the towers."""
    if is_multimodal(config, settings):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@contextmanager
def _loading(name: str) -> Iterator[None]:
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # the loaders raise all kinds
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise UserError(
            f"transformers cannot load {name} ({reason:.200}). Give a causal language model, or upgrade transformers."
        ) from None
    finally:
        if bars:
            transformers.logging.enable_progress_bar()
