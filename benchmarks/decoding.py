"""One answer at a time: tokens a second of the generator and its peers, beside the limit that memory bandwidth sets.

    python benchmarks/decoding.py qwen3_1_7b.json --engine strop strop:weights=nf4 hf:compile=on unsloth --out FILE

It takes the job options of `strop bench`. Each row is a process with a fresh adapter, which answers one random prompt
greedily: once to compile, and then timed, prefill included. `hf:compile=on` is transformers' compiled static cache.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from script import main
from torch.nn.attention import sdpa_kernel

from strop.benchmark import groundwork, records
from strop.benchmark.arms import Arm, Sweep, arms
from strop.benchmark.peer_models import import_peer
from strop.benchmark.peers import Peer
from strop.benchmark.processes import holding_gpu, run_all, run_one
from strop.generation.generator import Generator
from strop.generation.request import Request, Rule
from strop.job import Job, Plan
from strop.job.settings import Settings, option
from strop.kernels.attention import WITHOUT_CUDNN
from strop.models.architecture import Architecture, DeltaConfig
from strop.models.backends import backend_of
from strop.models.checkpoint import Checkpoint
from strop.models.peft.targets import trainable
from strop.planning import probe
from strop.planning.memory import bytes_of
from strop.runtime.hardware import DTYPES, peak_bytes
from strop.runtime.progress import say
from strop.training.scorer import Scorer

Answer = Callable[[], list[int]]


@dataclass(frozen=True)
class Decoding(Settings):
    prompt_tokens: int = option(64, help="of the prompt", at_least=1)
    answer_tokens: int = option(512, help="of the answer", at_least=1)
    time_limit: float = option(120.0, help="seconds after which a row is stopped", above=0)
    out: str = option(str(Path(__file__).parent / "results/decode.json"), help="a JSON file for the record")


def needed_bytes(job: Job, model: Architecture, positions: range) -> float:
    """That a step must read, on average: matrices, adapters, the head, and the cache. A state is also written."""
    itemsize, cache = DTYPES[job.dtype].itemsize, 0.0
    for mixer in (block.mixer for block in model.blocks):
        if isinstance(mixer, DeltaConfig):
            cache += 2 * 4 * mixer.heads * mixer.head_dim**2
        else:
            keys = np.minimum(positions, mixer.window or positions.stop).mean()
            cache += 2 * itemsize * mixer.kv_heads * mixer.head_dim * keys
    others = model.vocab_size * model.hidden_size + trainable(job, model, active=True)
    return sum(fused.active_size * bytes_of(fused, job) for fused in model.all_linears()) + others * itemsize + cache


def ours(arm: Arm, checkpoint: Checkpoint, request: Request) -> Answer:
    generator = Generator(Scorer(arm.job, arm.plan, checkpoint, 64).model.language_model(), arm.plan)
    return lambda: generator([request], Rule(0, 1.0, ()))[0].tokens


def theirs(arm: Arm, checkpoint: Checkpoint, request: Request) -> Answer:
    peer = Peer(replace(arm, tuning=replace(arm.tuning, compile=False, packing="masked")), checkpoint)
    model, ids = peer.model.eval(), torch.tensor([request.prompt], device=peer.hardware.device)
    for parameter in peer.trained:
        parameter.data = parameter.data.to(DTYPES[peer.job.dtype])
    options = {"max_new_tokens": request.max_tokens, "min_new_tokens": request.max_tokens, "do_sample": False}
    if arm.engine == "unsloth":
        model.for_inference()
    elif arm.tuning.compile:
        options["cache_implementation"] = "static"

    @torch.no_grad()
    @sdpa_kernel(WITHOUT_CUDNN)  # which spares it cuDNN's plan for each new length
    def answer() -> list[int]:
        whole = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=True, **options)
        return whole[0, ids.shape[1] :].tolist()

    return answer


def timed(arm: Arm, checkpoint: Checkpoint, asked: Decoding, take_gpu: Callable[[], None]) -> dict[str, Any]:
    if arm.engine != "strop":
        import_peer(arm, checkpoint)
    prompt = np.random.default_rng(0).integers(256, size=asked.prompt_tokens).tolist()
    take_gpu()
    load = ours if arm.engine == "strop" else theirs
    answer, seconds = load(arm, checkpoint, Request(tuple(prompt), asked.answer_tokens, 0.0, 0)), []
    for _ in range(2):
        start, tokens = time.perf_counter(), answer()
        seconds.append(time.perf_counter() - start)
    peak = peak_bytes(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    figures = {"first_call_seconds": seconds[0], "tokens_per_second": len(tokens) / seconds[1], "peak_bytes": peak}
    return figures | {"first_tokens": tokens[:8]}


def decoding(sweep: Sweep, asked: Decoding, job: Job, plan: Plan) -> None:
    every = arms(job, plan, sweep)
    models = groundwork.models(every)
    run_one(groundwork.random_weights(models))
    tasks = [partial(timed, arm, model.checkpoint, asked) for arm, model in zip(every, models, strict=True)]
    record, rows = records.new_record("decoding"), {}
    positions = range(asked.prompt_tokens, asked.prompt_tokens + asked.answer_tokens)
    record["workload"] = {"prompt_tokens": asked.prompt_tokens, "answer_tokens": asked.answer_tokens}
    for index, result in run_all(partial(holding_gpu, partial(probe.timed, job.dtype)), tasks, asked.time_limit):
        if index is None:
            hardware, bandwidth = result["hardware"], result["rates"].bytes
            record["card"] = {"name": hardware.name, "bytes_per_second": bandwidth}
            continue
        arm, model = every[index], models[index]
        rows[index] = row = arm.described() | model.described() | result
        if row["status"] == "ok":
            own = replace(arm.job, dtype=hardware.arithmetic(arm.job.dtype))
            step = needed_bytes(own, backend_of(model.checkpoint).architecture, positions)
            row["share_of_limit"] = row["tokens_per_second"] * step / bandwidth
        say(
            f"{row['label']}: "
            + (row["error"] or f"{row['tokens_per_second']:,.0f} tokens/s, {row['share_of_limit']:.0%}")
        )
        records.save(record | {"rows": [rows[each] for each in sorted(rows)]}, Path(asked.out))


if __name__ == "__main__":
    from decoding import Decoding, decoding  # the other processes find these under this name

    main(decoding, {"engines": Sweep, "workload": Decoding, "job": Job, "plan": Plan}, ["model"])
