"""A model of the native decoder as plain data: its sizes, its variations, and the tensors that they imply."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

Config = dict[str, Any]
# By the part that it plays in the decoder: a tensor's name in the checkpoint, and its shape.
Named = dict[str, tuple[str, tuple[int, ...]]]
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Joined:
    """Projections of one input, which are multiplied as one."""

    inputs: int
    outputs: dict[str, int]  # by the module's full name in the checkpoint
    bias: bool = False

    @property
    def size(self) -> int:
        return self.inputs * sum(self.outputs.values())

    @property
    def keys(self) -> list[str]:
        return [f"{name}.weight" for name in self.outputs]


def module_names(linears: Iterable[Joined]) -> list[str]:
    return [name for joined in linears for name in joined.outputs]


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    key_heads: int
    size: int
    rope: Config
    window: int | None = None
    scale: float | None = None  # of the scores, where it is not one over the root of the size
    norms: bool = False  # on queries and keys
    value_norm: bool = False
    keys_as_values: bool = False  # one projection gives both
    gated: bool = False  # q_proj also gives a gate for each head's output
    borrows: int | None = None  # the layer whose keys and values this one reads, having none of its own
    qkv_bias: bool = False
    out_bias: bool = False

    def linears(self, layer: str, width: int) -> dict[str, Joined]:
        own = "" if self.borrows is not None else "k" if self.keys_as_values else "kv"
        outputs = {"q": self.heads * (1 + self.gated)} | dict.fromkeys(own, self.key_heads)
        qkv = {f"{layer}self_attn.{name}_proj": heads * self.size for name, heads in outputs.items()}
        return {
            "mix_in": Joined(width, qkv, self.qkv_bias),
            "mix_out": Joined(self.heads * self.size, {f"{layer}self_attn.o_proj": width}, self.out_bias),
        }

    def tensors(self, layer: str) -> Named:
        normed = "" if not self.norms else "qk" if self.borrows is None else "q"
        return {f"{name}_norm": (f"{layer}self_attn.{name}_norm.weight", (self.size,)) for name in normed}


@dataclass(frozen=True)
class DeltaShape:
    heads: int
    key_heads: int
    size: int
    taps: int

    @property
    def channels(self) -> int:
        return (2 * self.key_heads + self.heads) * self.size

    def linears(self, layer: str, width: int) -> dict[str, Joined]:
        outputs = {"qkv": self.channels, "z": self.heads * self.size, "b": self.heads, "a": self.heads}
        return {
            "mix_in": Joined(width, {f"{layer}linear_attn.in_proj_{name}": size for name, size in outputs.items()}),
            "mix_out": Joined(self.heads * self.size, {f"{layer}linear_attn.out_proj": width}),
        }

    def tensors(self, layer: str) -> Named:
        return {
            "taps": (f"{layer}linear_attn.conv1d.weight", (self.channels, 1, self.taps)),
            "log_rate": (f"{layer}linear_attn.A_log", (self.heads,)),
            "step_bias": (f"{layer}linear_attn.dt_bias", (self.heads,)),
            "out_weight": (f"{layer}linear_attn.norm.weight", (self.size,)),
        }


@dataclass(frozen=True)
class Block:
    mixer: AttentionShape | DeltaShape
    mlp_width: int


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    blocks: tuple[Block, ...]
    eps: float
    context: int
    tied: bool
    prefix: str = "model."  # of the text model's tensors
    mlp_bias: bool = False
    gelu: bool = False
    norm_offset: float = 0.0  # added to the stored weight of each part called a norm
    sandwich: bool = False  # updates are normed too, and a layer's output is scaled
    embedding_scale: float = 1.0
    padding: int | None = None  # the token whose embedding transformers does not train
    logit_cap: float | None = None
    per_layer_width: int = 0  # of the embedding that each layer has to itself
    per_layer_vocabulary: int = 0
    bounded: bool = False  # whether it has no position beyond `context`
    lacking: str | None = None  # the feature that the native decoder lacks, in a model that goes through transformers

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def noisy(self) -> bool:
        """Whether a pass may draw random numbers of its own, as transformers' models do for their dropout."""
        return self.lacking is not None

    @property
    def attentions(self) -> list[AttentionShape]:
        return [block.mixer for block in self.blocks if isinstance(block.mixer, AttentionShape)]

    @property
    def embedding(self) -> str:
        return f"{self.prefix}embed_tokens.weight"

    def linears(self, index: int) -> dict[str, Joined]:
        layer, block, small = f"{self.prefix}layers.{index}.", self.blocks[index], self.per_layer_width
        gate_up = {f"{layer}mlp.{name}_proj": block.mlp_width for name in ("gate", "up")}
        linears = block.mixer.linears(layer, self.width) | {
            "gate_up": Joined(self.width, gate_up, self.mlp_bias),
            "down": Joined(block.mlp_width, {f"{layer}mlp.down_proj": self.width}, self.mlp_bias),
        }
        if small:
            linears["per_layer_in"] = Joined(self.width, {f"{layer}per_layer_input_gate": small})
            linears["per_layer_out"] = Joined(small, {f"{layer}per_layer_projection": self.width})
        return linears

    @cached_property
    def linears_by_layer(self) -> list[dict[str, Joined]]:
        return [self.linears(index) for index in range(self.layers)]

    def all_linears(self) -> Iterator[Joined]:
        return (joined for linears in self.linears_by_layer for joined in linears.values())

    def tensors(self, index: int) -> Named:
        """A layer's tensors, its linear layers aside."""
        layer = f"{self.prefix}layers.{index}."
        norms = {"mixer_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
        if self.sandwich:
            norms["mixer_update_norm"], norms["mlp_norm"] = "post_attention_layernorm", "pre_feedforward_layernorm"
            norms["mlp_update_norm"] = "post_feedforward_layernorm"
        if self.per_layer_width:
            norms["per_layer_update_norm"] = "post_per_layer_input_norm"
        named: Named = {part: (f"{layer}{name}.weight", (self.width,)) for part, name in norms.items()}
        if self.sandwich:
            named["scale"] = f"{layer}layer_scalar", (1,)
        return named | self.blocks[index].mixer.tensors(layer)

    def outer_tensors(self) -> Named:
        named: Named = {
            "embedding": (self.embedding, (self.vocabulary, self.width)),
            "head": (self.embedding if self.tied else HEAD, (self.vocabulary, self.width)),
            "final_norm": (f"{self.prefix}norm.weight", (self.width,)),
        }
        if all_layers := self.layers * self.per_layer_width:
            named["table"] = f"{self.prefix}embed_tokens_per_layer.weight", (self.per_layer_vocabulary, all_layers)
            named["projection"] = f"{self.prefix}per_layer_model_projection.weight", (all_layers, self.width)
            named["projection_norm"] = f"{self.prefix}per_layer_projection_norm.weight", (self.per_layer_width,)
        return named

    def parts(self) -> dict[str, str]:
        """The part that each tensor plays, by its key; linear layers aside."""
        named = [self.outer_tensors(), *map(self.tensors, range(self.layers))]
        return {key: part for each in named for part, (key, _) in each.items()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that a checkpoint must hold."""
        shapes = dict(self.outer_tensors().values())
        for index in range(self.layers):
            shapes.update(self.tensors(index).values())
        for joined in self.all_linears():
            shapes |= {f"{name}.weight": (outputs, joined.inputs) for name, outputs in joined.outputs.items()}
            shapes |= {f"{name}.bias": (outputs,) for name, outputs in joined.outputs.items() if joined.bias}
        return shapes

    @cached_property
    def parameters(self) -> int:
        return sum(map(prod, self.shapes().values()))

    @property
    def looked_up(self) -> int:
        """The parameters that are never multiplied, and so can stay in host memory."""
        own = 0 if self.tied else self.vocabulary * self.width
        return own + self.per_layer_vocabulary * self.layers * self.per_layer_width
