"""Self-distillation: sample a model's answers to prompts, train it on them, and compare before with after."""

import json
import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from strop.corpus.answers import Rendering
from strop.corpus.conversation import BadRow, Conversation
from strop.corpus.mixing import named_sources
from strop.corpus.order import held_back
from strop.corpus.prepare import check
from strop.corpus.prompts import Prompt, read_prompts
from strop.evaluation.tasks import scorable, scored, task_of
from strop.generation.answer import Answer
from strop.generation.endpoint import Endpoint
from strop.generation.sampler import SamplingOptions, answers, subject_of
from strop.generation.samples import FORMAT, as_message
from strop.job import Job, Plan, RunError, UserError
from strop.job.errors import Resumable
from strop.job.job import given_options
from strop.job.sampling import Distilling
from strop.job.source import read_json
from strop.models.backends import suited
from strop.planning.planner import Planner
from strop.runs import hub, trackers
from strop.runs.folder import DISTILL, GENERATION, RECORD, SAMPLES, claimed, has_saved, read, write
from strop.runs.inheritance import INHERITABLE, parent_of
from strop.runs.trained import Trained
from strop.runtime.hardware import detect_hardware, limit_restored
from strop.runtime.progress import say
from strop.workflows.push import push
from strop.workflows.train import train

log = logging.getLogger("strop")
_STUB = 80  # characters, under which a finished answer of one line is dropped
_LEAST_TOKENS = 2  # in a step, while the answers' lengths are unknown
_SETS = ("train", "held-out")
_OF_TRAINING = ("steps", "loss", "eval_loss_before", "eval_loss", "tokens_per_second", "peak_bytes", "seconds")


@limit_restored()
def distill(job: Job, out: str | os.PathLike[str], *, plan: Plan = Plan(), **options: Any) -> dict[str, Any]:
    """Distil on the prompts in the job's data, into the run `out`, or go on there. `options` are its own flags."""
    asked, folder = Distilling(**options), Path(os.path.abspath(os.path.expanduser(out)))
    if job.objective != "sft":
        raise UserError("distill is supervised training on the model's own answers. Leave --objective out.")
    check(job)
    trackers.require(job.track)
    if any(weight != 1 for _, weight in named_sources(job.data)):
        raise UserError("distill samples each prompt alike, so its DATA takes no weight. Leave that out.")
    with claimed(folder, resume=True):
        if has_saved(folder) and not (folder / DISTILL).is_dir():
            raise UserError(f"{folder} holds a run that was not distilled. Give another --out.")
        job = _with_weights_of_run(job, folder)
        subject = subject_of(job, job.weights)
        if not asked.sample_only:
            job = _trainable(job, subject, plan)
        prompts, held_out, counts = _split(job, subject)
        task = task_of(held_out, asked) if held_out else "loss"
        if not (held_out or asked.sample_only):
            if asked.task or asked.run_code:
                raise UserError("There are no held-out problems to score. Give --holdout or --eval-data.")
            log.warning("Nothing will show whether this helps. --holdout or --eval-data compares before with after.")
        counts |= _sample(subject, job, plan, asked, prompts, held_out, folder)
    result = dict.fromkeys(_OF_TRAINING) | {"out": str(folder), "sampling": counts}
    result |= {"task": task, "problems": len(held_out), "rows": [], "answers": []}
    if asked.sample_only:
        return result
    if not counts["kept"]:
        raise RunError(f"No answer in {folder / SAMPLES} is fit to train on. Look at them, and change the sampling.")

    data, eval_data = (tuple(map(str, (folder / DISTILL).glob(f"{name}.jsonl"))) for name in _SETS)
    training = replace(job, data=data, eval_data=eval_data, holdout=0.0, columns=(), max_rows=None)
    try:
        result |= train(training, folder, plan=plan, resume=True, _asked=INHERITABLE)
    except Resumable as error:  # this command always resumes, and has no flag for it
        if error.cure:
            error.cure = "Give the same command again to go on."
        raise
    _set_decoding(folder, asked)
    if job.push:
        push(folder, job.push)
    if task != "loss":
        held_out = scorable(task, held_out)
        temperatures = tuple(dict.fromkeys(asked.decode_temperature))
        sampling = SamplingOptions(
            temperatures, asked.top_k, asked.top_p, asked.max_tokens, asked.eval_samples, job.seed
        )
        run = subject_of(Job(str(folder), dtype=job.dtype), None)
        # Both by strop's generator, even beside a server, which has only the first.
        before = answers(subject, job.model, held_out, sampling, plan, None, folder / DISTILL / "before.jsonl")
        after = answers(run, str(folder), held_out, sampling, plan, None, folder / DISTILL / "after.jsonl")
        result |= scored(task, held_out, after, before)
    write(folder / DISTILL / "result.json", {key: result[key] for key in result if key != "out"} | {"format": FORMAT})
    return result


def _with_weights_of_run(job: Job, folder: Path) -> Job:
    """An adapter answers, and trains on, with the weight format that it was trained on."""
    if "weights" in given_options(job) or job.method == "full" or not (parent := parent_of(job.model, job.revision)):
        return job
    weights = read(folder / RECORD)["job"]["weights"] if has_saved(folder) else parent.job.stored_weights
    if weights != job.weights:
        say(f"options taken from {parent.name}: --weights {weights}")
    return replace(job, weights=weights)


def _trainable(job: Job, subject: Trained, plan: Plan) -> Job:
    """Refuse before the hours of sampling what training would refuse after them."""
    tried, hardware = suited(job, subject.backend), replace(detect_hardware(), count=plan.gpus or 1)
    tried = replace(tried, dtype=hardware.arithmetic(job.dtype))  # type: ignore[arg-type]
    next(Planner(tried, plan, subject.backend, hardware, _LEAST_TOKENS).resolved_plans())
    return replace(job, push=hub.repository(job.push)) if job.push else job


def _split(job: Job, subject: Trained) -> tuple[list[Prompt], list[Prompt], dict[str, int]]:
    """The prompts to train on, those that are held out, and counts of both and of the rest."""
    prompts, counts = read_prompts(job.data, job.max_rows, job, subject.prompt_format)
    if job.eval_data != ():
        held_out, _ = read_prompts(job.eval_data, None, job, subject.prompt_format)
    else:
        held_out = [prompts[index] for index in held_back(len(prompts), job.holdout, job.seed)[1]]
    withheld = {prompt.key for prompt in held_out}
    for_training = [prompt for prompt in prompts if prompt.key not in withheld]
    if not for_training:
        raise UserError("Every prompt is held out. Lower --holdout, or give --eval-data other prompts.")
    left = {key: counts[key] for key in ("repeated", "unreadable")} | {"withheld": len(prompts) - len(for_training)}
    say(f"prompts: {len(for_training):,}" + "".join(f", without {n:,} {what}" for what, n in left.items() if n))
    return for_training, held_out, {"prompts": len(for_training), **left}


def _sample(
    subject: Trained,
    job: Job,
    plan: Plan,
    asked: Distilling,
    prompts: list[Prompt],
    held_out: list[Prompt],
    folder: Path,
) -> dict[str, int]:
    """Sample what is missing, write the data that training reads, and count the answers by kind."""
    sampling = SamplingOptions(
        (asked.temperature,), asked.top_k, asked.top_p, asked.max_tokens, asked.samples, job.seed
    )
    endpoint = Endpoint(asked) if asked.endpoint else None
    if not has_saved(folder) and (templated := next((x for x in (*prompts, *held_out) if x.is_templated), None)):
        raise UserError(f"{templated.place} is written in the chat template already. Give distill the plain prompt.")

    def rows(prompts: Sequence[Prompt], path: Path) -> tuple[list[dict[str, Any]], Counter[str]]:
        groups = answers(subject, job.model, prompts, sampling, plan, endpoint, path, unmixed=True)[asked.temperature]
        kept, counts = [], Counter(answers=0, tokens=0, cut_off=0, empty=0, stubs=0, special=0, bad_calls=0, kept=0)
        for prompt, group in zip(prompts, groups, strict=True):  # in the prompts' order, whichever ended first
            for answer in group:
                kind = _classify(prompt, answer, subject)
                counts.update({"answers": 1, "tokens": answer.tokens or 0, "cut_off": answer.cut_off, kind: 1})
                if kind == "kept":
                    kept.append(prompt.row(as_message(answer)))
        return kept, counts

    for_training, counts = rows(prompts, folder / SAMPLES)
    measured = [prompt.row(prompt.reference) for prompt in held_out if prompt.reference]
    if held_out and not measured:
        say("the held-out prompts have no answers, so the held-out loss is on the model's own")
        measured, _ = rows(held_out, folder / DISTILL / "held-out-samples.jsonl")
    (folder / DISTILL).mkdir(exist_ok=True)
    for name, some in zip(_SETS, (for_training, measured), strict=True):
        path, content = folder / DISTILL / f"{name}.jsonl", "".join(json.dumps(row) + "\n" for row in some).encode()
        if not has_saved(folder):
            if content:
                write(path, content)
            else:
                path.unlink(missing_ok=True)
            continue
        # By the messages alone, since release 0.1.0 left out the rows' chat_template_kwargs.
        stored = path.read_bytes().splitlines() if path.exists() else []
        openings = [json.dumps({"messages": row["messages"]}).encode()[:-1] for row in some]
        if len(stored) != len(some) or not all(map(bytes.startswith, stored, openings)):
            raise UserError(f"{folder} has trained on other prompts or answers than these. Give another --out.")
    return counts


def _classify(prompt: Prompt, answer: Answer, subject: Trained) -> str:
    """Nothing is checked for correctness."""
    text = answer.text.strip()
    if not (text or answer.tool_calls or (answer.cut_off and answer.reasoning.strip())):
        return "empty"
    # Training would read it as text, which the model did not write.
    if subject.vocabulary.spells_control(text + repr(answer.tool_calls)):
        return "special"
    if answer.tool_calls:
        return "kept" if _can_be_written(prompt, answer, subject) else "bad_calls"
    short = len(text) < _STUB and "\n" not in text and not answer.reasoning
    return "stubs" if short and not answer.cut_off else "kept"


def _can_be_written(prompt: Prompt, answer: Answer, subject: Trained) -> bool:
    """A model may make calls that its template refuses, such as several at once for Llama."""
    messages = [*prompt.messages, prompt.row(as_message(answer))["messages"][-1]]
    conversation = Conversation(messages, [], list(prompt.tools) or None, template_kwargs=prompt.template_kwargs)
    try:
        template = subject.chat_format.template_for(conversation)
        Rendering(conversation, template, subject.vocabulary, set()).answer(len(messages) - 1, weighted=False)
    except BadRow:
        return False
    return True


def _set_decoding(folder: Path, asked: Distilling) -> None:
    temperature = asked.decode_temperature[0]
    stops = {"eos_token_id": read_json(folder / GENERATION)["eos_token_id"]}
    sampling = {"temperature": temperature, "top_k": asked.top_k, "top_p": asked.top_p} if temperature else {}
    write(folder / GENERATION, stops | {"do_sample": bool(temperature)} | sampling)
