"""Whether an export, in the program that it was made for, is the model that was trained."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

import torch
from torch import Tensor

from strop.corpus.example import TokenSequence
from strop.corpus.parts import Message
from strop.corpus.prepare import prepare
from strop.corpus.sandbox import compile_template
from strop.exporting.loaders import Loader, predictions
from strop.job import Job, RunError, UserError
from strop.job.objectives import PREFERENCES
from strop.kernels.layout import Layout
from strop.kernels.loss import kl_divergence
from strop.models.backend import Backend
from strop.models.hf import inference
from strop.models.native.backend import NativeBackend
from strop.models.storage import Storage
from strop.models.tower import AttachedTower, Tower, layout_rows
from strop.runs.trained import Trained

_ROWS, _TOKENS_A_ROW, _LONGEST = 6, 32, 2048
# In nats a token. An export may drift by a share of what training changed, within these bounds. The lower one is what
# rounding alone does, by the arithmetic that the models are compared in.
_SHARE, _MOST = 0.1, 0.05
_ROUNDING = {torch.float32: 0.001, torch.float16: 0.002, torch.bfloat16: 0.01}

_BUILT_IN = [
    ("What is the capital of France?", "The capital of France is Paris, on the river Seine."),
    ("What's 1234 + 98765?", "It's 99,999: add the units, then the tens, and so on."),
    ("Write a Python function that doubles x.", "```python\ndef double(x):\n    return 2 * x\n```"),
    ("Say hello in three languages.", "Grüß Gott!  ¡Hola!\n\n你好 🙂"),
]


@dataclass(frozen=True)
class Expected:
    """The trained model's predictions on some rows."""

    source: str
    sequences: list[TokenSequence]
    predictions: list[Tensor]
    effect: float | None  # the divergence of the same model without its adapter, if it has one
    shift: float | None  # its divergence from the run on its own weights, where others were asked for
    dtype: torch.dtype


def expect(subject: Trained, context: int, images: bool = True) -> Expected:
    """`images` says whether the export can be given any."""
    source, sequences = _samples(subject, min(context, _LONGEST), images)
    dtype, trained, effect = _measured(subject, sequences, bool(subject.updates))
    if not all(each.isfinite().all() for each in trained):
        raise RunError("The trained model's own output is not finite. Export an earlier checkpoint.")
    shift = None
    if subject.own_job:
        shift = _mean_divergence(_measured(replace(subject, job=subject.own_job), sequences, False)[1], trained)
    return Expected(source, sequences, trained, effect, shift, dtype)


def _measured(
    subject: Trained, sequences: list[TokenSequence], with_effect: bool
) -> tuple[torch.dtype, list[Tensor], float | None]:
    """Only the native decoder adapts and quantises experts. Other models go through transformers' layers."""
    backend = subject.backend
    with subject.running() as storage:
        if isinstance(backend, NativeBackend) and backend.architecture.experts and backend.holds_adapter():
            predicted: Any = partial(_native_predictions, backend, storage, sequences)
        else:
            model = inference.load(backend, storage)
            predicted = partial(_transformers_predictions, model, backend, storage, sequences)
        trained = list(predicted(adapted=True))
        return storage.dtype, trained, _mean_divergence(trained, predicted(adapted=False)) if with_effect else None


def _transformers_predictions(
    model: Any, backend: Backend, storage: Storage, sequences: list[TokenSequence], adapted: bool
) -> Iterator[Tensor]:
    if not adapted:
        inference.drop_adapters(model)
    return map(partial(predictions, model, backend.saved_tower(storage, AttachedTower, adapted)), sequences)


def _native_predictions(
    backend: NativeBackend, storage: Storage, sequences: list[TokenSequence], adapted: bool
) -> Iterator[Tensor]:
    network, tower = backend.load_saved(storage, adapted), backend.saved_tower(storage, Tower, adapted)
    for sequence in sequences:
        ids = torch.tensor(sequence.ids[:-1], dtype=torch.int64)
        segments = [sequence.predictors] if sequence.images else []
        layout = Layout.of([len(ids)], [0], "plain", storage.device, False, layout_rows(backend.architecture, segments))
        hidden = network(network.embed(ids, tower(segments) if tower and segments else None), layout, 0, None)
        yield network.head.logits(hidden[torch.tensor(sequence.loss_mask[1:])]).log_softmax(1).cpu()


def _mean_divergence(true: Iterable[Tensor], got: Iterable[Tensor]) -> float:
    return float(torch.cat([kl_divergence(p, q) for p, q in zip(true, got, strict=True)]).mean())


def _samples(subject: Trained, longest: int, images: bool) -> tuple[str, list[TokenSequence]]:
    run, job = str(subject.checkpoint.adapter or subject.checkpoint.name), subject.job
    own = Job(run, job.data, columns=job.columns, loss_on=job.loss_on, skip_bad_rows=True, max_rows=4 * _ROWS)
    if job.objective in PREFERENCES:
        own = replace(own, objective=job.objective)
    source, prepared = "the run's data", None
    with suppress(UserError):  # it has moved, or was never a file
        prepared = prepare(replace(own, seq_len=min(job.seq_len, longest)))
    if not prepared or (prepared.has_images and not images):
        rows = [{"prompt": question, "completion": answer} for question, answer in _BUILT_IN]
        source, prepared = "built-in rows", prepare(Job(run, rows, seq_len=longest))
    sequences = []
    for sequence in prepared.train.sequences(range(min(_ROWS, len(prepared.train))))[:_ROWS]:
        sequences.append(sequence.head(sequence.loss_mask.nonzero()[0][:_TOKENS_A_ROW][-1] + 1))
    return source, sequences


def compare(subject: Trained, expected: Expected, loader: Loader, limit: float | None = None) -> dict[str, Any]:
    """The drift, and in `problems` each way in which the export is not the trained model."""
    divergences, agreements = [], []
    for sequence, true in zip(expected.sequences, expected.predictions, strict=True):
        got, candidates = loader.likeliest(sequence)
        divergences.append(_divergence(true.gather(1, candidates), got))
        agreements.append(true.argmax(1) == candidates[:, 0])
    drift = torch.cat(divergences).mean()
    if expected.effect is None:  # a whole model has no adapter, whose absence could hide in rounding
        limit = limit or max(_ROUNDING.values())
    else:
        limit = limit or min(max(_SHARE * expected.effect, _ROUNDING[expected.dtype]), _MOST)

    problems = [] if drift <= limit else [f"its predictions drift by {drift:.2g} nats a token, above {limit:.2g}"]
    texts = [
        subject.vocabulary.tokenizer.decode(each.ids[each.ids >= 0].tolist()).strip() for each in expected.sequences
    ]
    texts += [text for _, text in _BUILT_IN]
    for text in (subject.template.stop + each for each in texts):  # as in a conversation, whose opening comes next
        if problem := _difference(subject, loader.tokens(text), [subject.vocabulary.raw(text)]):
            problems.append(f"it cuts text into other tokens: {problem}")
            break
    for messages in _conversations(subject):
        if problem := _difference(
            subject, loader.prompt(subject.template.taken(messages)), _prompts(subject, messages)
        ):
            problems.append(f"it builds another prompt from a conversation: {problem}")
            break
    problems += [f"it does not stop at {subject.decode([each])}" for each in subject.stops if not loader.stops_at(each)]
    return {
        "consumer": loader.name,
        "samples": expected.source,
        "tokens": sum(map(len, divergences)),
        "kl": float(drift),
        "kl_limit": limit,
        "kl_without_adapter": expected.effect,
        "kl_of_other_weights": expected.shift,
        "same_token": float(torch.cat(agreements).float().mean()),
        "problems": problems,
    }


def _divergence(true: Tensor, got: Tensor) -> Tensor:
    """KL from log probabilities of some candidates, since llama.cpp reports no more. All others count as one."""
    p, q = (each.double().exp() for each in (true, got))
    p, q = (torch.cat([each, 1 - each.sum(1, keepdim=True)], 1).clamp(min=1e-6) for each in (p, q))
    return kl_divergence(*((each / each.sum(1, keepdim=True)).log() for each in (p, q)))


def _conversations(subject: Trained) -> list[list[Message]]:
    (first, answer), (second, _) = _BUILT_IN[:2]
    turns = [("system", "Be brief."), ("user", first), ("assistant", answer), ("user", second)]
    messages = [{"role": role, "content": content} for role, content in turns]
    conversations = []
    for each in (messages[1:2], messages[:2], messages[1:]):
        try:
            subject.prompt(each)
        except UserError:  # the template has no place for it
            continue
        conversations.append(each)
    return conversations


def _prompts(subject: Trained, messages: list[Message]) -> list[list[int]]:
    """The prompt of training, and the same with today's date, where the template prints one."""
    render, now = compile_template(subject.facts["templates"]["default"], subject.facts["variables"]), datetime.now()
    variables = {
        "messages": subject.template.taken(messages),
        "tools": None,
        "add_generation_prompt": True,
        "strftime_now": now.strftime,
    }
    dated = [render(variables), render(variables | {"date_string": now.strftime("%d %b %Y")})]
    return [subject.prompt(messages), *map(subject.vocabulary.raw, dated)]


def _difference(subject: Trained, got: list[int], allowed: list[list[int]]) -> str | None:
    if got in allowed:
        return None
    true = allowed[0]
    start = next((i for i, (a, b) in enumerate(zip(got, true, strict=False)) if a != b), min(len(got), len(true)))
    theirs, ours = ([subject.vocabulary.tokenizer.id_to_token(i) for i in ids[start:][:4]] for ids in (got, true))
    return f"{theirs} for {ours}, from token {start}"
