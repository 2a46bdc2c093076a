"""strop train"""

from dataclasses import dataclass
from typing import Any

import strop
from strop.cli.command import Command
from strop.job import Job, Plan
from strop.job.settings import Settings, option


@dataclass(frozen=True)
class Destination(Settings):
    out: str | None = option(None, help="the run's folder (default: a new one under runs/)")
    resume: bool = option(False, help="go on with the run in --out, or start it if there is none yet")


def _show(result: dict[str, Any]) -> None:
    from strop.training.progress import duration, size

    print(
        f"{result['steps']:,} steps in {duration(result['seconds'])}, {result['tokens_per_second']:,.0f} tokens/s, "
        f"peak memory {size(result['peak_bytes'])}, last loss {result['loss']:.4f}"
    )
    if result["eval_loss"] is not None:
        print(f"held-out loss: {result['eval_loss_before']:.4f} before, {result['eval_loss']:.4f} after")
    print(f"saved in {result['out']}")


COMMAND = Command(
    name="train",
    summary="fine-tune a model with LoRA or QLoRA",
    settings={"run": Destination, "job": Job, "plan": Plan},
    positional=("model", "data"),
    run=lambda where, job, plan: strop.train(job, where.out, plan=plan, resume=where.resume),
    show=_show,
)
