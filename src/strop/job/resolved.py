"""A plan with nothing left open."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from strop.job.plan import Plan

_GRAPH_SPACING = 64  # in tokens, between the sizes of small graphs


@dataclass(frozen=True)
class ResolvedPlan:
    micro_batch: int  # in rows of seq_len tokens
    seq_len: int
    capacity: int  # tokens of the largest micro-batch: those rows', or fewer if no step has so many
    recomputed: int  # layers
    offload: str
    attention: str
    eager: bool
    graphs: bool
    gpus: int = 1
    shard: bool = False
    share: bool = False  # whether sequences are merged into prefix trees
    trunk: int = 0  # the most tokens whose keys and values are kept from one micro-batch to the next
    # Below 1, tokens that no loss reads skip the last layers; and about this fraction of a micro-batch goes on.
    supervised: float = 1.0
    image_tokens: int = 0  # of the data's largest image
    fp8_head: bool = False  # whether the head's backward matmul is in FP8

    @property
    def form(self) -> Literal["plain", "triton"]:
        return "plain" if self.eager else "triton"

    @property
    def loss_rows(self) -> int:
        """How many rows of logits exist at a time."""
        if self.eager:
            return min(256, self.capacity)
        return min(512 if self.recomputed else 4096, self.capacity)

    @property
    def skips(self) -> bool:
        return self.supervised < 1

    def kernel(self, lengths: Iterable[int]) -> str:
        """The attention kernel for a micro-batch of such paths. A branch is always shorter than a full row."""
        # cuDNN builds a plan for each shape, so it gets only those that come again and again.
        return "triton" if self.attention == "cudnn" and set(lengths) != {self.seq_len} else self.attention

    def padded(self, lengths: Sequence[int]) -> int:
        """How many tokens a micro-batch is padded to: graphs come in a few sizes."""
        tokens = sum(lengths)
        if not self.graphs or self.kernel(lengths) == "cudnn":
            return tokens
        return min(tokens + -tokens % (_GRAPH_SPACING if tokens <= 2048 else 256), self.capacity)

    @property
    def graph_count(self) -> int:
        """How many sizes of graph sequences of mixed lengths can need."""
        sizes = range(1, self.capacity + 1, _GRAPH_SPACING) if self.graphs else ()
        return len({self.padded([tokens]) for tokens in sizes})

    def pinned(self, memory: str | None) -> Plan:
        pins = {name: getattr(self, name) for name in ("micro_batch", "offload", "attention", "eager")}
        pins["share"] = "prefixes" if self.share else "none"
        several: dict[str, Any] = {"gpus": self.gpus if self.gpus > 1 else None, "shard": self.shard or None}
        return Plan(memory=memory, recompute=self.recomputed or "none", **pins | several)
