"""Train a job, and leave its run in a folder."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from strop.corpus.prepare import Prepared, check, prepare
from strop.job import Job, Plan, UserError
from strop.job.source import fetch
from strop.training.folder import claimed
from strop.training.stopwatch import Stopwatch

_DERIVED = Plan()


def train(
    job: Job, out: str | os.PathLike[str] | None = None, *, plan: Plan = _DERIVED, resume: bool = False
) -> dict[str, Any]:
    """Train `job` into the folder `out` (by default a new one under runs/), and return the run's summary."""
    watch = Stopwatch()
    if resume and out is None:
        raise UserError("--resume needs --out, the folder of the run to go on with.")
    check(job)
    folder = Path(out or time.strftime("runs/%Y%m%d-%H%M%S")).expanduser().absolute()
    with claimed(folder, resume):
        fetch(job.model, ["config.json", "adapter_config.json"])
        prepared = _preparing(job)

        # Only now, since torch takes seconds to import, and the mistakes above need none of it.
        from strop.models.checkpoint import find
        from strop.training.card import this_card
        from strop.training.run import run

        base = find(job.model)
        this_card()  # starts CUDA
        watch.lap("imports")
        data = prepared()
        watch.lap("data")
        return run(job, plan, base, data, folder, watch)


def _preparing(job: Job) -> Callable[[], Prepared]:
    """Start on the data, and return what waits for it. Off the main thread, its slow imports get their own process."""
    future: Future[Prepared] = Future()

    def work() -> None:
        try:
            future.set_result(prepare(job))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()  # an executor's thread would hold up Ctrl-C
    return future.result
