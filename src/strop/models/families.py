"""What sets one family of the native decoder apart from another, read from a checkpoint's config."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from strop.job import UserError
from strop.models import rope

Config = dict[str, Any]
EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


@dataclass(frozen=True)
class Joined:
    """Projections of one input, which are multiplied as one."""

    inputs: int
    outputs: dict[str, int]  # by the module's full name in the checkpoint
    bias: bool


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # one for each layer
    eps: float
    rope: Config
    context: int
    tied: bool
    head_norms: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False

    @property
    def layers(self) -> int:
        return len(self.windows)

    def linears(self, layer: int) -> dict[str, Joined]:
        attention, mlp = f"model.layers.{layer}.self_attn.", f"model.layers.{layer}.mlp."
        q, kv = self.heads * self.head_size, self.key_heads * self.head_size
        qkv = {attention + "q_proj": q, attention + "k_proj": kv, attention + "v_proj": kv}
        gate_up = {mlp + "gate_proj": self.mlp_width, mlp + "up_proj": self.mlp_width}
        return {
            "qkv": Joined(self.width, qkv, self.qkv_bias),
            "out": Joined(q, {attention + "o_proj": self.width}, self.out_bias),
            "gate_up": Joined(self.width, gate_up, self.mlp_bias),
            "down": Joined(self.mlp_width, {mlp + "down_proj": self.width}, self.mlp_bias),
        }

    def all_linears(self) -> Iterator[Joined]:
        return (joined for layer in range(self.layers) for joined in self.linears(layer).values())

    def norms(self, layer: int) -> dict[str, int]:
        """The width of each norm's weight: attention's, the MLP's, and any of the queries and keys."""
        widths = {"input_layernorm": self.width, "post_attention_layernorm": self.width}
        if self.head_norms:
            widths |= {"self_attn.q_norm": self.head_size, "self_attn.k_norm": self.head_size}
        return {f"model.layers.{layer}.{name}.weight": width for name, width in widths.items()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that a checkpoint must hold."""
        shapes = {EMBEDDING: (self.vocabulary, self.width), FINAL_NORM: (self.width,)}
        if not self.tied:
            shapes[HEAD] = shapes[EMBEDDING]
        for layer in range(self.layers):
            shapes |= {name: (width,) for name, width in self.norms(layer).items()}
        for joined in self.all_linears():
            shapes |= {f"{name}.weight": (outputs, joined.inputs) for name, outputs in joined.outputs.items()}
            shapes |= {f"{name}.bias": (outputs,) for name, outputs in joined.outputs.items() if joined.bias}
        return shapes

    @property
    def parameters(self) -> int:
        return sum(map(prod, self.shapes().values()))


def architecture(config: Config, name: str) -> Architecture:
    """The native decoder for a config. A feature that it lacks is an error, never ignored."""
    family = config.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        raise UserError(f"{name} is a {family} model. strop trains these families: {', '.join(_FAMILIES)}.")
    try:
        result = _FAMILIES[family](config)
        if lacking := _lacking(config, result):
            raise UserError(f"{name} uses {lacking}, which strop does not implement. Choose a model without it.")
        rope.frequencies(result.rope, result.head_size)
    except KeyError as error:
        raise UserError(f"{name}: config.json lacks {error}. Use the config that was saved with the model.") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"{name}: config.json has a bad value ({error}). Use the one saved with the model.") from None
    return result


def _lacking(config: Config, result: Architecture) -> str | None:
    if quantisation := config.get("quantization_config"):
        return f"weights already quantised by {quantisation.get('quant_method', 'bitsandbytes')}"
    if config.get("hidden_act", "silu") != "silu":
        return f"the activation {config['hidden_act']}"
    if result.rope["rope_type"] not in rope.SCALINGS:
        return f"the rope scaling {result.rope['rope_type']}"
    if (result.rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1:
        return "partial_rotary_factor"
    if config.get("is_causal") is False:
        return "bidirectional attention"
    return next((key for key in ("attention_dropout", "per_layer_config") if config.get(key)), None)


def _plain(config: Config, context: int) -> Architecture:
    width, heads = int(config["hidden_size"]), int(config["num_attention_heads"])
    context = config.get("max_position_embeddings", context)
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return Architecture(
        vocabulary=int(config["vocab_size"]),
        width=width,
        mlp_width=int(config["intermediate_size"]),
        heads=heads,
        key_heads=int(config.get("num_key_value_heads") or heads),
        head_size=int(config.get("head_dim") or width // heads),
        windows=(None,) * config["num_hidden_layers"],
        eps=float(config.get("rms_norm_eps", 1e-6)),
        rope={
            "rope_type": scaling.get("type", "default"),
            "rope_theta": config.get("rope_theta", 10000.0),
            "max_position_embeddings": context,
            "original_max_position_embeddings": context,
            **scaling,
            **{key: config[key] for key in ["original_max_position_embeddings"] if key in config},
        },
        context=context,
        tied=config.get("tie_word_embeddings", False),
    )


def _llama(config: Config) -> Architecture:
    bias = config.get("attention_bias", False)
    return replace(_plain(config, 2048), qkv_bias=bias, out_bias=bias, mlp_bias=config.get("mlp_bias", False))


def _mistral(config: Config) -> Architecture:
    # transformers reads a Mistral config that lists its layers' types as Ministral's.
    types = config.get("layer_types") or ["sliding_attention"] * config["num_hidden_layers"]
    plain = _plain({"num_key_value_heads": 8} | config, 131072)
    return replace(plain, windows=_windows(types, config.get("sliding_window", 4096)))


def _qwen2(config: Config) -> Architecture:
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    types = config.get("layer_types") or [
        "sliding_attention" if layer >= config.get("max_window_layers", 28) else "full_attention"
        for layer in range(config["num_hidden_layers"])
    ]
    return replace(_plain({"num_key_value_heads": 32} | config, 32768), windows=_windows(types, window), qkv_bias=True)


def _qwen3(config: Config) -> Architecture:
    bias = config.get("attention_bias", False)
    return replace(_qwen2({"head_dim": 128} | config), head_norms=True, qkv_bias=bias, out_bias=bias)


def _windows(layer_types: list[str], window: int | None) -> tuple[int | None, ...]:
    if unknown := set(layer_types) - {"sliding_attention", "full_attention"}:
        raise ValueError(f"unknown layer type {unknown.pop()}")
    return tuple(window if kind == "sliding_attention" else None for kind in layer_types)


_FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
}
