"""`strop bench` of GRPO, with answers of log-normal lengths in place of those of --max-tokens that random weights give.

    python benchmarks/grpo_lengths.py MODEL DATA --config benchmarks/grpo.yaml --run-code --out FILE

The median is half of --max-tokens. Every step of every engine has the same lengths: strop's answers are cut off at
them, and a peer's are made to end there.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from conversations import SPREAD
from script import main

from strop.benchmark.arms import Arm, Sweep, Timing, arms
from strop.benchmark.timing import time_arm
from strop.benchmark.trl_peers import peer_class
from strop.cli.bench import COMMAND, Destination
from strop.generation.generator import Generator
from strop.job import Job, Plan
from strop.models.checkpoint import Checkpoint
from strop.workflows.bench import time_arms


def with_lengths(arm: Arm, checkpoint: Checkpoint, timing: Timing, take_gpu: Callable[[], None]) -> dict[str, Any]:
    options = arm.job.objective_options
    drawn = np.random.RandomState(0).lognormal(np.log(options.max_tokens / 2), SPREAD, arm.job.batch * options.samples)
    lengths = drawn.clip(2, options.max_tokens).astype(int).tolist()
    if arm.engine == "strop":
        patch = cutting_off(lengths)
    else:
        peer_class(arm, checkpoint)  # which imports Unsloth before transformers
        patch = ending_at(lengths)
    with patch:
        return time_arm(arm, checkpoint, timing, take_gpu)


def cutting_off(lengths: list[int]) -> Any:
    generate = Generator.__call__

    def cut_off(generator: Generator, requests: list[Any], *others: Any) -> Any:
        return generate(generator, [replace(x, max_tokens=n) for x, n in zip(requests, lengths, strict=True)], *others)

    return mock.patch.object(Generator, "__call__", cut_off)


def ending_at(lengths: list[int]) -> Any:
    from transformers import GenerationMixin

    make = GenerationMixin._get_logits_processor

    def with_ends(model: Any, generation_config: Any, input_ids_seq_length: int, **others: Any) -> Any:
        stop = int(np.ravel(generation_config.eos_token_id)[0])
        lasts = torch.tensor(lengths, device=model.device) + input_ids_seq_length - 1

        def end(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            logits[:, stop] = torch.where(lasts <= ids.shape[1], 1e4, -1e4)
            return logits

        processors = make(model, generation_config, input_ids_seq_length, **others)
        processors.insert(0, end)
        return processors

    return mock.patch.object(GenerationMixin, "_get_logits_processor", with_ends)


def grpo_lengths(sweep: Sweep, timing: Timing, where: Destination, job: Job, plan: Plan) -> None:
    COMMAND.show(time_arms(arms(job, plan, sweep), timing, where.out, with_lengths))


if __name__ == "__main__":
    from grpo_lengths import grpo_lengths  # the other processes find its functions under this name

    main(grpo_lengths, COMMAND.settings)
