"""Measure a model on data: its loss, and its answers where they can be scored. A run stands beside its base model."""

import logging
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from strop.corpus.prepare import check
from strop.corpus.prompts import Prompt, read_prompts
from strop.corpus.sources import token_places
from strop.evaluation import calls, preferences
from strop.evaluation.base import Base, base_of
from strop.evaluation.loss import measured
from strop.evaluation.metric import Metric, MetricError
from strop.evaluation.selection import problems_of, selected, with_columns_of
from strop.evaluation.tasks import Answers, scorable, scored, task_of
from strop.generation.endpoint import Endpoint
from strop.generation.sampler import SamplingOptions, answers, subject_of
from strop.job import Job, Plan, UserError
from strop.job.functions import load_function
from strop.job.job import given_options, rereadable
from strop.job.objectives import DEFAULTS, PREFERENCES
from strop.job.sampling import Evaluating, Task
from strop.models.checkpoint import find
from strop.runs.inheritance import parent_of
from strop.runs.trained import Resident, Trained, with_new_tokens
from strop.runtime.hardware import limit_restored
from strop.runtime.progress import printable, say

log = logging.getLogger("strop")
_PROBE_ROWS = 20  # rows that tell whether the data holds problems
_SCORE_NAMES = {"match": ["accuracy"], "tools": list(calls.SCORES)}


@limit_restored()
def eval(job: Job, *, plan: Plan = Plan(), **options: Any) -> dict[str, Any]:
    """Measure the job's model on its held-out part, or else on all its data. `options` are the command's own flags."""
    asked, given = Evaluating(**options), given_options(job)
    check(job)
    plan.require_one_gpu("eval")
    function = load_function(asked.metric, "--metric") if asked.metric is not None else None
    job, model, parent = rereadable(job), find(job.model, revision=job.revision), parent_of(job.model, job.revision)
    model = with_new_tokens(model, job)
    run = parent.job if parent else Job(job.model)
    if isinstance(job.model, Resident):
        run = replace(run, weights=job.model.subject.job.weights, dtype=job.model.subject.job.dtype)
    weights = asked.weights or (job.weights if "weights" in given else run.stored_weights)
    seq_len = asked.seq_len or (job.seq_len if "seq_len" in given else run.seq_len)
    # As in chat: a run's bf16 falls back to a dtype that the GPU has.
    dtype = run.dtype if job.dtype == "auto" and run.dtype != "bf16" else job.dtype
    job = with_columns_of(parent, job, keep_pairs=True) if parent else job
    job = selected(replace(job, weights=weights, seq_len=seq_len, dtype=dtype), parent)
    of_preferences = job.objective != "sft"
    base = base_of(model, parent, of_preferences) if asked.base else None
    subject = cache(lambda: subject_of(job, job.weights))  # which the loss alone does not need

    result = dict.fromkeys(["loss", "perplexity", "bits_per_token", "supervised_tokens", "problems"])
    result |= {"task": "loss", "model": job.model, "base": base and base.name, "rows": [], "answers": []}
    task, problems = _problems(job, asked, subject)
    taken = {*result, "metric", "format", "top_k", "top_p", *_SCORE_NAMES.get(task, ())}
    taken |= set(preferences.NAMES if of_preferences else ())
    metric = Metric(function, problems, taken) if function else None
    result["metric"] = metric and metric.name
    is_sampled = task != "loss" or metric is not None
    if asked.endpoint and not is_sampled:
        raise UserError(
            "A server gives answers, and no loss. Drop --endpoint, or give --task match, --run-code or --metric."
        )
    sampling = sampling_options(subject(), asked, job.seed) if is_sampled else None
    if not asked.endpoint and of_preferences:
        beta = run.objective_options.beta if run.objective in PREFERENCES else DEFAULTS["dpo"]["beta"]
        result |= preferences.measured(job, plan, model, base.checkpoint if base else None, beta)
    elif not asked.endpoint and (not is_sampled or all(map(_has_answer, problems))):
        result |= measured(job, plan, model, base.checkpoint if base else None)
    if sampling:
        problems = problems if metric else scorable(task, problems)
        with _answers_folder(asked) as folder:
            after, before = _answers(job, subject(), plan, asked, sampling, problems, base, folder)
            scores = scored(task, problems, after, before, metric)
        scores |= {"top_k": sampling.top_k, "top_p": sampling.top_p, "base": base.name if base and before else None}
        first = [row for row in scores["rows"] if row["temperature"] == scores["rows"][0]["temperature"]]
        result |= scores | {"rows": result["rows"] + scores["rows"]} | {row["metric"]: row["model"] for row in first}
    return result


def _has_answer(problem: Prompt) -> bool:
    """To take the loss on. A conversation may have some, and end with the user's message."""
    answered = bool(problem.reference) or any(message["role"] == "assistant" for message in problem.messages)
    return answered and not problem.only_for_sampling


def _problems(job: Job, asked: Evaluating, subject: Callable[[], Trained]) -> tuple[Task, list[Prompt]]:
    def read() -> tuple[Task, list[Prompt]]:
        problems, counts = problems_of(job, subject(), to_call=asked.task == "tools")
        say(f"problems: {len(problems):,}" + "".join(f", without {n:,} {what} rows" for what, n in counts.items() if n))
        return task_of(problems, asked), problems

    if asked.metric is not None or (asked.task != "loss" and (asked.task or asked.run_code)):
        return read()
    if asked.task or token_places(job.data):
        return "loss", []
    try:
        first, _ = read_prompts(job.data, min(job.max_rows or _PROBE_ROWS, _PROBE_ROWS), job, subject().prompt_format)
    except UserError:  # such as a prompt that is too long. Reading for the loss reports what is really wrong.
        return "loss", []
    if task_of(first, asked) not in ("loss", "tools"):
        return read()
    if any(each.reader or (asked.endpoint and each.tools) for each in first):  # the calls may come in later rows
        try:
            task, problems = read()
        except UserError as error:  # nobody asked for more than the loss, which takes longer rows
            log.warning("Tool calls are not scored. %s", error)
        else:
            if any("tool_calls" in said for each in problems if not each.reference_calls for said in each.messages):
                say("some rows go on after their last tool call; --task tools scores those calls too")
            return task, problems
    return "loss", []


@contextmanager
def _answers_folder(asked: Evaluating) -> Iterator[Path | None]:
    """A mistake in the user's metric shows only after sampling, so the answers are kept for it even without --out."""
    folder = Path(asked.out).expanduser() if asked.out else None
    if temporary := not folder and asked.metric is not None:
        folder = Path(tempfile.mkdtemp(prefix="strop-answers-"))
    try:
        yield folder
    except MetricError as error:
        temporary = False
        kept = f"The answers are kept, and the same command with --out {shlex.quote(str(folder))} scores them."
        raise UserError(f"{printable(str(error))} {kept}") from error.__cause__
    finally:
        if temporary:
            shutil.rmtree(str(folder))


def _answers(
    job: Job,
    subject: Trained,
    plan: Plan,
    asked: Evaluating,
    sampling: SamplingOptions,
    problems: list[Prompt],
    base: Base | None,
    folder: Path | None,
) -> tuple[Answers, Answers | None]:
    """The model's, and the base's."""
    endpoint = Endpoint(asked) if asked.endpoint else None
    if base and endpoint:
        names = {endpoint.listed(job.model), endpoint.listed(base.name)}
        if len(names - {None}) < 2:
            if endpoint.listed(base.name) and not endpoint.listed(job.model):
                raise UserError(f"{endpoint.url} serves {base.name}, and not the run. Serve it as {job.model}.")
            log.warning("%s does not list both the run and %s, so the run is measured alone.", endpoint.url, base.name)
            base = None

    def answers_of(subject: Trained, name: str, file: str) -> Any:
        return answers(subject, name, problems, sampling, plan, endpoint, folder / file if folder else None)

    after, before = answers_of(subject, job.model, "answers.jsonl"), None
    if base:  # in the run's template and weight format, so that training is all that differs
        before = answers_of(replace(subject, checkpoint=base.checkpoint), base.name, "base-answers.jsonl")
    return after, before


def sampling_options(subject: Trained, asked: Evaluating, seed: int) -> SamplingOptions:
    config = subject.generation if subject.generation.get("do_sample") else {"temperature": 0.0}
    given: dict[str, Any] = {key: config.get(key) for key in ("temperature", "top_k", "top_p")}
    try:
        own = Evaluating(**{key: value for key, value in given.items() if value is not None})
    except UserError as error:
        raise UserError(f"The model's generation_config.json has a bad value: {error}") from None
    top_k = (own.top_k or 0) if asked.top_k is None else asked.top_k
    temperatures = tuple(dict.fromkeys(asked.temperature or own.temperature or (1.0,)))
    if asked.samples > 1 and not any(temperatures):
        raise UserError("Greedy answers are all the same, so --samples needs a --temperature above 0.")
    return SamplingOptions(temperatures, top_k, asked.top_p or own.top_p or 1.0, asked.max_tokens, asked.samples, seed)
