"""Writing a run while it trains: a line of metrics at each step, and checkpoints from another thread."""

import json
import logging
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from strop.job import RunError
from strop.training import checkpoints
from strop.training.checkpoints import OPTIMIZER, TALLY, Tally
from strop.training.folder import ADAPTER, METRICS, flush, write
from strop.training.hub import Pusher
from strop.training.learner import Learner

USUAL_SECONDS = 600
log = logging.getLogger("strop")


def restore(learner: Learner, folder: Path) -> Tally:
    """Bring `learner` to the run's newest whole checkpoint, if it has one."""
    if (parts := checkpoints.newest(folder)) is None:
        return Tally()
    learner.restore(safetensors.torch.load(parts[ADAPTER]) | safetensors.torch.load(parts[OPTIMIZER]))
    return Tally(**json.loads(parts[TALLY]))


def unsaved(folder: Path, error: OSError) -> str:
    """What to say when the disk fails."""
    steps = checkpoints.saved_steps(folder)
    left = f"The checkpoint of step {steps[-1]} is whole." if steps else "There is no checkpoint."
    return f"{error.filename or folder}: {error.strerror}. {left}"


class Saver:
    """A disk that fills up costs checkpoints, but neither the earlier ones nor the training in memory."""

    def __init__(self, learner: Learner, folder: Path, pusher: Pusher | None) -> None:
        self._learner, self._folder, self._pusher = learner, folder, pusher
        self._writer, self._last = ThreadPoolExecutor(1), time.monotonic()
        self._writing: Future[None] | None = None
        self._unwritten = bytearray()
        self._metrics = open(folder / METRICS, "ab", buffering=0)  # noqa: SIM115 (see close)
        with open(folder / METRICS, "rb") as file:  # steps after the checkpoint are about to be taken again
            self._metrics.truncate(sum(len(line) for line in islice(file, learner.steps) if line.endswith(b"\n")))

    def note(self, metrics: Mapping[str, Any]) -> None:
        self._unwritten += json.dumps(metrics).encode() + b"\n"
        with suppress(OSError):  # the line waits for room
            self._drain()

    def due(self, step: int) -> bool:
        every = self._learner.job.save_every
        return step % every == 0 if every else time.monotonic() - self._last >= USUAL_SECONDS

    def save(self, tally: Tally) -> None:
        """Copy the state now, and write it while training goes on."""
        self.wait()
        self._last = time.monotonic()
        if self._learner.steps in (0, *checkpoints.saved_steps(self._folder)):
            return
        try:
            self._drain()
        except OSError as error:
            self._warn(self._learner.steps, error)
            return
        state = {key: tensor.to("cpu", copy=True) for key, tensor in self._learner.state().items()}
        self._writing = self._writer.submit(self._write, self._learner.steps, state, asdict(tally))

    def wait(self) -> None:
        if self._writing:
            self._writing.result()

    def finish(self, tally: Tally) -> None:
        """Write the last step's adapter, and see all the metrics onto the disk."""
        adapters = self._learner.adapters
        write(self._folder / ADAPTER, _serialised(adapters.named(adapters.values.cpu()), self._learner.steps))
        self._drain()
        flush(self._folder / METRICS)
        checkpoints.prune(self._folder, self._learner.job.keep, tally.held_out)

    def close(self) -> None:
        self._writer.shutdown()
        self._metrics.close()

    def _drain(self) -> None:
        while self._unwritten:
            del self._unwritten[: self._metrics.write(self._unwritten)]

    def _write(self, step: int, state: dict[str, Tensor], tally: dict[str, Any]) -> None:
        adapter = {key: state.pop(key) for key in list(state) if key.startswith("base_model.")}
        parts = {ADAPTER: _serialised(adapter, step), OPTIMIZER: _serialised(state, step)}
        try:
            flush(self._folder / METRICS)
            checkpoints.store(self._folder, step, parts | {TALLY: json.dumps(tally).encode()})
            checkpoints.prune(self._folder, self._learner.job.keep, tally["held_out"])
            write(self._folder / ADAPTER, parts[ADAPTER])
        except OSError as error:
            self._warn(step, error)
            return
        if self._pusher:
            self._pusher.offer()

    def _warn(self, step: int, error: OSError) -> None:
        log.warning(f"Saving step {step} failed. {unsaved(self._folder, error)} Make room before the next save.")


def _serialised(tensors: Mapping[str, Tensor], step: int) -> bytes:
    if not all(tensor.sum().isfinite() for tensor in tensors.values()):
        raise RunError(f"Step {step} left values that are not finite, so it was not saved. Try a lower --lr.")
    return safetensors.torch.save(dict(tensors), {"format": "pt"})
