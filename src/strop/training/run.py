"""From a job and its prepared data to a finished run."""

import logging
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from strop.corpus.order import most_step_tokens, step_count
from strop.corpus.prepare import Prepared
from strop.job import Job, Plan, UserError
from strop.job.settings import flag
from strop.models.adapters import short_names
from strop.models.checkpoint import Checkpoint
from strop.models.families import architecture
from strop.training.folder import ADAPTER, ADAPTER_CONFIG, FORMAT, RECORD, SUMMARY, replacing, write
from strop.training.learner import Learner
from strop.training.loop import fit
from strop.training.progress import say, size
from strop.training.settings import adapter_config, job_yaml
from strop.training.stopwatch import Stopwatch

log = logging.getLogger("strop")


def run(job: Job, plan: Plan, base: Checkpoint, data: Prepared, folder: Path, watch: Stopwatch) -> dict[str, Any]:
    steps = step_count(job, len(data.train))
    longest = _longest_document(job, base, data)
    learner = Learner(job, plan, base, max(most_step_tokens(data.train.lengths, job.batch, job.seed, steps), longest))
    watch.lap("loading")
    say(*_opening(learner, steps), *data.summary())
    learner.warm_up()
    watch.lap("compiling")

    write(folder / RECORD, {"format": FORMAT})
    shutil.copytree(data.tokenizer, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    every = [name for joined in learner.architecture.all_linears() for name in joined.outputs]
    write(folder / ADAPTER_CONFIG, adapter_config(job, base.name, list(learner.adapters.by_projection), every))
    write(folder / "generation_config.json", {"eos_token_id": list(data.stop_ids)})
    write(folder / "job.yaml", job_yaml(learner.job))
    watch.lap("saving")

    summary = {"format": FORMAT} | fit(learner, data, steps, folder, watch)
    with replacing(folder / ADAPTER) as draft:
        tensors = learner.adapters.named(learner.adapters.values.cpu())
        save_file({key: x.clone() for key, x in tensors.items()}, draft, {"format": "pt"})
    watch.lap("saving")
    summary |= {"seconds": sum(watch.parts.values()), "seconds_by_part": watch.parts}
    summary |= {"device": learner.card.name, "plan": asdict(learner.plan)}
    write(folder / SUMMARY, summary)
    return summary | {"out": str(folder)}


def _longest_document(job: Job, base: Checkpoint, data: Prepared) -> int:
    """A bound on the tokens of one document, having checked that the model can read them."""
    model = architecture(base.config, base.name)
    if data.largest_id >= model.vocabulary:
        raise UserError(
            f"The data has token id {data.largest_id}, and {base.name} knows only {model.vocabulary} tokens. "
            "Use the tokenizer that the model was trained with."
        )
    longest = min(job.seq_len, max(int(each.lengths.max()) for each in (data.train, data.held_out) if each))
    if longest > model.context:
        log.warning(
            f"The longest example has {longest:,} tokens, and {base.name} was made for {model.context:,}. "
            f"--seq-len {model.context} keeps within that."
        )
    return longest


def _opening(learner: Learner, steps: int) -> list[str]:
    job, adapted = learner.job, learner.adapters.by_projection
    trainable, frozen = len(learner.adapters.values), learner.architecture.parameters
    pins = [f"{flag(name)} {value}" for name, value in asdict(learner.plan).items() if name != "eager" and value]
    return [
        f"model: {job.model}, on strop's own decoder",
        f"adapted: {len(adapted)} modules at rank {job.rank}: {', '.join(short_names(adapted))}",
        f"trainable: {trainable:,} of {frozen + trainable:,} parameters ({trainable / (frozen + trainable):.2%})",
        f"weights: {size(learner.model.weight_bytes)} in {job.dtype if job.weights == 'bf16' else job.weights}",
        f"plan: {steps:,} steps in {job.dtype} on {learner.card.name}, with {' '.join(pins)}"
        + " --eager" * bool(learner.plan.eager),
    ]
