"""Where a step's time goes, by kind of work, and its longest kernels.

    python benchmarks/breakdown.py MODEL [DATA] --config RECIPE --out FILE

It takes the job and plan options of `strop bench`, and `--sweep`. The times are those of the step as `train` runs it.
A CUDA graph does not say who launched its kernels, so the step is then run once more without graphs, with each
operation labelled by the code that calls it, and each kernel's time is shared out as its name and grid's was there.
"""

import gc
import json
import sys
import tempfile
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
from script import main
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode

import strop
from strop.benchmark import groundwork, records
from strop.benchmark.arms import Arm, Sweep, arms
from strop.benchmark.processes import run_all
from strop.benchmark.timing import first_steps, forget, loaded
from strop.corpus.example import total_tokens
from strop.job import Job, Plan
from strop.job.settings import Settings, option
from strop.kernels.jit import triton
from strop.models.architecture import Architecture
from strop.models.backends import backend_of
from strop.models.checkpoint import Checkpoint
from strop.runtime.hardware import clock
from strop.runtime.progress import say
from strop.training.trainer import Trainer

Event = dict[str, Any]
KINDS = ("matmuls", "adapters", "attention", "loss", "element-wise", "optimiser", "idle")
# By the file that an operation is called from, the innermost first. The head's matmuls count as loss.
FILES = {
    "loss": ("loss",),
    "attention": ("attention", "flash", "chunked_attention", "delta", "delta_chunks", "attention_kernels"),
    "adapters": ("adapter", "dropout", "dropout_matmul"),
    "matmuls": ("frozen", "fourbit", "trainable"),
    "optimiser": ("adamw", "parameters"),
}
MATMULS = {"mm": 0, "_scaled_mm": 0, "_int_mm": 0, "addmm": 1, "addmm_": 1}  # the index of the left operand
LABEL, PACKAGE = "kind: ", str(Path(strop.__file__).parent)


@dataclass(frozen=True, kw_only=True)
class Asked(Settings):
    out: str = option(help="a JSON file for the record")
    kernels: int = option(15, help="how many of the longest kernels are listed", at_least=0)


class Labels(TorchDispatchMode):
    def __init__(self, job: Job, model: Architecture) -> None:
        super().__init__()
        self.adapted, margins = job.method != "full", (0, 64, 128)
        sizes = {(fused.inputs, sum(fused.outputs.values())) for fused in model.all_linears()}
        self.frozen = {(k + margin, n) for size in sizes for k, n in (size, size[::-1]) for margin in margins}

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name = operation.overloadpacket.__name__
        with record_function(f"{LABEL}{self.kind(name, arguments)}: {name}"):
            return operation(*arguments, **options or {})

    def kind(self, name: str, arguments: Sequence[Any]) -> str:
        files, frame = [], sys._getframe()
        while frame := frame.f_back:
            if frame.f_code.co_filename.startswith(PACKAGE):
                files.append(Path(frame.f_code.co_filename).stem)
        if "loss" in files:
            return "loss"
        if "attention" in name:  # autograd calls PyTorch's own backward from no file
            return "attention"
        if kind := next((kind for file in files for kind in FILES if file in FILES[kind]), None):
            return kind
        if name == "_binary_matmul":  # BitLM's, in Triton
            return "matmuls"
        if name in MATMULS and not (self.adapted and "linear" in files):
            return "matmuls"
        if name in MATMULS:  # tokens by a frozen weight; an adapter's gradient has its left operand transposed
            left, right = arguments[MATMULS[name] :][:2]
            return "matmuls" if tuple(right.shape) in self.frozen and left.stride(1) == 1 else "adapters"
        innermost = {
            "linear": "adapters" if self.adapted else "matmuls",
            "trainer": "optimiser",
            "scorer": "optimiser",
        }
        return innermost.get(files[0], "element-wise") if files else "element-wise"

    @contextmanager
    def with_triton(self) -> Iterator[None]:
        run = triton.JITFunction.run

        def labelled(function: Any, *arguments: Any, **options: Any) -> Any:
            with record_function(f"{LABEL}{self.kind(function.__name__, ())}: {function.__name__}"):
                return run(function, *arguments, **options)

        with self, mock.patch.object(triton.JITFunction, "run", labelled):
            yield


def traced(step: Callable[[], Any], *activities: ProfilerActivity) -> list[Event]:
    with profile(activities=activities) as profiler:
        step()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(path := f"{folder}/trace.json")
        return json.loads(Path(path).read_text(errors="replace"))["traceEvents"]


def on_gpu(events: Sequence[Event]) -> list[Event]:
    """Copies to and from the host are left out: they run beside the kernels, or show as idle."""
    kinds = ("kernel", "gpu_memset", "gpu_memcpy")
    return [e for e in events if e.get("cat") in kinds and not any(way in e["name"] for way in ("HtoD", "DtoH"))]


def labels(events: Sequence[Event]) -> list[Event]:
    found = [e for e in events if e.get("cat") == "user_annotation" and e["name"].startswith(LABEL)]
    return sorted(found, key=lambda event: event["ts"])


def attributed(real: Sequence[Event], labelled: Sequence[Event]) -> Iterator[tuple[str, str, float]]:
    """The name, kind and seconds of each kernel in the trace `real`, or of each share of one."""
    spans = labels(labelled)
    starts = [span["ts"] for span in spans]
    calls = [e for e in labelled if e.get("cat") in ("cuda_runtime", "cuda_driver") and "correlation" in e["args"]]
    launched = {call["args"]["correlation"]: call["ts"] for call in calls}

    def keys(kernel: Event) -> tuple[Any, ...]:
        return (kernel["name"], str(kernel["args"].get("grid"))), kernel["name"]

    shares: dict[Any, Counter[str]] = defaultdict(Counter)
    for kernel in on_gpu(labelled):
        at = launched.get(kernel["args"].get("correlation"), 0)
        if (index := bisect_right(starts, at) - 1) >= 0 and at <= starts[index] + spans[index]["dur"]:
            for key in keys(kernel):
                shares[key][spans[index]["name"].split(": ")[1]] += kernel["dur"] or 1
    for kernel in on_gpu(real):
        own = next((shares[key] for key in keys(kernel) if key in shares), Counter(unlabelled=1))
        for kind, weight in own.items():
            yield kernel["name"], kind, 1e-6 * kernel["dur"] * weight / own.total()


def break_down(arm: Arm, checkpoint: Checkpoint, listed: int, take_gpu: Callable[[], None]) -> dict[str, Any]:
    model = backend_of(checkpoint).architecture
    steps = first_steps(arm.job, model.vocab_size, 9 if arm.job.data != () else 1)
    examples = sorted(steps, key=total_tokens)[len(steps) // 2]
    take_gpu()
    trainer = loaded(arm, checkpoint, steps)
    assert isinstance(trainer, Trainer)
    trainer.warm_up([examples])

    def step() -> float:
        start = clock(trainer.hardware.device)
        forget(trainer)
        trainer.upcoming = examples.copy
        trainer.step(examples, trainer.job.peak_rate)
        return clock(trainer.hardware.device) - start

    step()
    seconds, mode = median(step() for _ in range(3)), Labels(arm.job, model)
    if trainer.hardware.capability:
        real = traced(step, ProfilerActivity.CUDA)
        trainer._runner.graphs = None  # micro-batches keep their sizes, and so kernels their grids
        gc.collect()
        torch.cuda.empty_cache()
        with mode.with_triton():
            parts = list(attributed(real, traced(step, ProfilerActivity.CPU, ProfilerActivity.CUDA)))
    else:  # the operations are the kernels; labelling slows them, so they give only the shares
        with mode:
            spans = labels(traced(step, ProfilerActivity.CPU))
        unit = seconds / sum(span["dur"] for span in spans)
        parts = [(*span["name"].split(": ")[:0:-1], unit * span["dur"]) for span in spans]

    kinds, kernels = Counter(dict.fromkeys(KINDS, 0.0)), Counter()
    for name, kind, time in parts:
        kinds[kind] += time
        kernels[name[:160], kind] += time
    kinds["idle"] = max(seconds - kinds.total(), 0)
    return {
        "plan": asdict(trainer.plan),
        "tokens": total_tokens(examples),
        "step_seconds": seconds,
        "seconds_by_kind": dict(kinds),
        "kernels": [{"name": name, "kind": kind, "seconds": s} for (name, kind), s in kernels.most_common(listed)],
    }


def breakdown(sweep: Sweep, asked: Asked, job: Job, plan: Plan) -> None:
    ours = [engine for engine in sweep.engine if engine.split(":")[0] == "strop"] or ["strop"]
    every = arms(job, plan, replace(sweep, engine=ours))
    models, record = groundwork.models(every), records.new_record("breakdown")
    tasks = [partial(break_down, arm, each.checkpoint, asked.kernels) for arm, each in zip(every, models, strict=True)]
    with closing(run_all(groundwork.survey(models), tasks, 600)) as results:
        for index, result in results:
            if index is None:
                record["card"] = result.get("card")
                continue
            record["rows"].append(row := every[index].described() | models[index].described() | result)
            records.save(record, Path(asked.out))
            say(f"{row['label']}: {row['error'] or format(1000 * row['step_seconds'], ',.1f') + ' ms'}")
            say(*(f"{1000 * time:9.2f}  {kind}" for kind, time in row.get("seconds_by_kind", {}).items()), "")
            say(*(f"{1000 * k['seconds']:9.2f}  {k['kind']:13}{k['name']:.70}" for k in row.get("kernels", [])), "")


if __name__ == "__main__":
    from breakdown import breakdown  # the other processes find its functions under this name

    main(breakdown, {"rows": Sweep, "record": Asked, "job": Job, "plan": Plan})
