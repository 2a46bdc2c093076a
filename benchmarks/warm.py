"""Fill the compile caches for the rows of a benchmark, side by side, so that none holds the card while it compiles.

    python benchmarks/warm.py MODEL [DATA] --config RECIPE --engine unsloth liger:compile=on

It takes the options of `strop bench`, and times nothing. Run it while nothing else is being timed. A peer runs its
real passes, so that it compiles the very same code, but keeps no activations and one layer's weights: a dozen fit.
"""

import gc
import re
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch
from script import main
from torch import Tensor

from strop.job import Job, Plan
from strop.models.checkpoint import Checkpoint
from strop.training.learner import Learner
from strop.training.progress import say
from strop.workflows.benchmark import groundwork
from strop.workflows.benchmark.arms import Arm, Sweep, arms
from strop.workflows.benchmark.peer_models import import_peer
from strop.workflows.benchmark.peers import Peer
from strop.workflows.benchmark.processes import at_most, run_all
from strop.workflows.benchmark.timing import first_steps

LOADING_AT_ONCE, LARGE_BYTES = 4, 2**22


def warm_strop(rows: Sequence[Arm], checkpoint: Checkpoint, wait: Callable[[], None]) -> dict[str, Any]:
    for arm in rows:
        Learner(arm.job, arm.plan, checkpoint, 64).warm_up()
        gc.collect()
        torch.cuda.empty_cache()
    return {}


def warm_peer(arm: Arm, checkpoint: Checkpoint, wait: Callable[[], None]) -> dict[str, Any]:
    import_peer(arm, checkpoint)
    with at_most(LOADING_AT_ONCE, "loading"):
        peer = Peer(arm, checkpoint)
        hollow(peer.model)
    with torch.autograd.graph.saved_tensors_hooks(forget, make_up):
        for documents in first_steps(arm.job, peer.architecture.vocabulary, 1 + (arm.job.data != ())):
            peer.loss(documents, learn=True)
            peer.model.zero_grad()
    return {}


def hollow(model: Any) -> None:
    """Give each frozen weight the memory of its like in an earlier layer, and Gemma's large table one row."""
    first: dict[Any, Tensor] = {}
    for name, weight in model.named_parameters():
        if "embed_tokens_per_layer" in name:
            weight.data = weight.data[:1].clone().expand_as(weight)
        elif not weight.requires_grad:
            weight.data = first.setdefault((re.sub(r"\d+", "", name), weight.shape, weight.dtype), weight.data)
    gc.collect()
    torch.cuda.empty_cache()


def forget(x: Tensor) -> Any:
    if x.nbytes < LARGE_BYTES or not (x.is_floating_point() or x.dtype == torch.bool):  # indices must stay valid
        return x.detach()
    return partial(torch.empty_strided, x.shape, x.stride(), dtype=x.dtype, device=x.device)


def make_up(kept: Any) -> Tensor:
    return kept if isinstance(kept, Tensor) else kept().zero_()


def warm_arms(every: Sequence[Arm]) -> None:
    """A row that fails here is left to compile in its own time."""
    models, start = groundwork.models(every), time.monotonic()
    list(run_all(groundwork.random_weights(models), [], None))
    tasks, ours = {}, {}
    for arm, model in zip(every, models, strict=True):
        if arm.engine == "strop":  # whose rows take seconds, and so share a process for each model
            ours.setdefault(model.checkpoint.name, []).append(arm)
            tasks[f"strop on {arm.described()['job']['model']}"] = partial(
                warm_strop, ours[model.checkpoint.name], model.checkpoint
            )
        else:
            tasks[arm.label] = partial(warm_peer, arm, model.checkpoint)
    with closing(run_all(None, list(tasks.values()), None)) as results:
        for index, result in results:
            news = f"{result['error']}\n{result.get('log', '')[-1500:]}" if result["error"] else "warm"
            say(f"{list(tasks)[index]}, after {time.monotonic() - start:.0f} s: {news}")


def warm(sweep: Sweep, job: Job, plan: Plan) -> None:
    warm_arms(arms(job, plan, sweep))


if __name__ == "__main__":
    from warm import warm  # the other processes find its functions under this name

    main(warm, {"rows": Sweep, "job": Job, "plan": Plan})
