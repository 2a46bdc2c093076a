"""Which examples each step gets. Nothing here has state, so a resumed run needs only its step's number."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from strop.job import Job

_MOST_EPOCHS_SEARCHED = 100


def step_count(job: Job, count: int) -> int:
    """How many steps `job` takes on `count` examples."""
    # Rounded first, since 0.1 epochs of 30 steps come to a hair over 3.
    return job.steps or max(1, math.ceil(round((job.epochs or 1) * -(-count // job.batch), 6)))


def step_examples(count: int, batch: int, seed: int, step: int) -> NDArray[np.int64]:
    """The examples of `step`, counted from 1. Each epoch is shuffled anew, and its last step may be short."""
    epoch, place = divmod(step - 1, -(-count // batch))
    return _shuffled(count, seed, epoch)[place * batch : (place + 1) * batch].copy()


def most_step_tokens(lengths: NDArray[np.int64], batch: int, seed: int, steps: int) -> int:
    """The tokens of the largest of `steps` steps; over very many epochs, of the largest that there could be."""
    starts = np.arange(0, len(lengths), batch)
    epochs = -(-steps // len(starts))
    if epochs > _MOST_EPOCHS_SEARCHED:
        return int(np.sort(lengths)[-batch:].sum())
    sums = [np.add.reduceat(lengths[_shuffled(len(lengths), seed, epoch)], starts) for epoch in range(epochs)]
    return int(np.concatenate(sums)[:steps].max())


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # NumPy promises a bit generator's raw stream for good, but not what its shuffles make of it.
    return np.argsort(np.random.PCG64([seed, epoch]).random_raw(count), kind="stable")
