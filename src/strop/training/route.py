"""A plan with nothing left open, in the terms that the step works in."""

from dataclasses import dataclass

from strop.job import Plan


@dataclass(frozen=True)
class Route:
    rows: int  # of seq_len tokens, to a pass
    seq_len: int
    recomputed: int  # layers
    offload: str
    attention: str
    eager: bool
    capturable: bool  # whether the kernels learn where documents lie from device memory alone

    @property
    def capacity(self) -> int:
        return self.rows * self.seq_len

    @property
    def graphs(self) -> bool:
        # A graph's memory pool cannot be lent to the loss, so it is for when memory is plenty.
        return self.capturable and not self.recomputed

    @property
    def loss_rows(self) -> int:
        """How many rows of logits exist at a time."""
        return 256 if self.eager else 512 if self.recomputed else 4096

    def plan(self, memory: str | None) -> Plan:
        """The plan that pins this route."""
        pins = {name: getattr(self, name) for name in ("offload", "attention", "eager")}
        return Plan(memory=memory, micro_batch=self.rows, recompute=self.recomputed or "none", **pins)
