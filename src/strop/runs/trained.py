"""A model as it was trained: its base, adapter and weight format, its template and the tokens that stop it."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from strop.corpus.chat_format import ChatFormat
from strop.corpus.conversation import BadRow, Conversation
from strop.corpus.parts import Message
from strop.corpus.prompts import PromptFormat
from strop.corpus.template import Template
from strop.corpus.tokenizer import new_tokens, read_facts, saved_tokenizer
from strop.corpus.vocabulary import Vocabulary
from strop.images.image import Image
from strop.job import Job, UserError
from strop.job.errors import OutOfMemory
from strop.job.file import read_job
from strop.job.source import fetch, read_json
from strop.kernels.launch import form
from strop.models.architecture import Architecture, module_names
from strop.models.backend import Backend
from strop.models.backends import backend_of
from strop.models.checkpoint import Checkpoint, find
from strop.models.peft.reading import Update
from strop.models.quant.formats import rounds_experts
from strop.models.storage import Storage
from strop.runs.folder import GENERATION, JOB, PROCESSORS, RECORD, read
from strop.runs.record import model_digest
from strop.runtime.hardware import DTYPES, detect_hardware

if TYPE_CHECKING:
    from strop.generation.generator import Generator
    from strop.models.model import Model

log = logging.getLogger("strop")


@dataclass(frozen=True)
class Trained:
    job: Job  # the run's, or the defaults where there is no run
    checkpoint: Checkpoint
    saved: Path  # see saved_tokenizer
    own_job: Job | None  # the run's, where `job` has other weights
    resident: "Resident | None" = None

    @property
    def tokenizer(self) -> Path:
        return self.saved / "tokenizer"

    @property
    def own_processor(self) -> list[Path]:
        """An adapter has these files if it was trained on images. They hold its --image-tokens."""
        return sorted(adapter.glob(PROCESSORS)) if (adapter := self.checkpoint.adapter) else []

    @cached_property
    def backend(self) -> Backend:
        return backend_of(self.checkpoint)

    @property
    def architecture(self) -> Architecture:
        return self.backend.architecture

    @property
    def updates(self) -> dict[str, Update]:
        return self.backend.adapter.updates if self.backend.adapter else {}

    @cached_property
    def quantised(self) -> list[str]:
        """The modules whose weights were rounded to four or eight bits."""
        linears = () if self.job.weights == "bf16" else self.architecture.all_linears()
        return module_names(
            each for each in linears if not each.experts or rounds_experts(each.experts, self.job.weights)
        )

    @cached_property
    def facts(self) -> dict[str, Any]:
        return read_facts(self.saved)

    @cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.saved)

    @property
    def template(self) -> Template:
        return self.chat_format.template

    @property
    def vocabulary(self) -> Vocabulary:
        return self.chat_format.vocabulary

    @cached_property
    def generation(self) -> dict[str, Any]:
        """The content of generation_config.json, with every token that ends an answer."""
        folders = [self.checkpoint.adapter, self.checkpoint.files([GENERATION])]
        paths = [folder / GENERATION for folder in folders if folder and (folder / GENERATION).is_file()]
        settings = read_json(paths[0]) if paths else {}
        declared = settings.get("eos_token_id", self.checkpoint.config.get("eos_token_id"))
        stops = [*self.chat_format.stops, *(declared if isinstance(declared, list) else [declared])]
        settings.pop("_from_model_config", None)  # with it, transformers may prefer config.json's stop tokens
        return settings | {"eos_token_id": [each for each in dict.fromkeys(stops) if each is not None]}

    @property
    def stops(self) -> list[int]:
        return self.generation["eos_token_id"]

    @property
    def context(self) -> int:
        config = self.checkpoint.config.get("text_config") or self.checkpoint.config
        return config.get("max_position_embeddings") or config.get("n_positions") or 2**24

    @cached_property
    def prompt_format(self) -> PromptFormat:
        return PromptFormat(self.chat_format, self.context, self.architecture.vocab_size)

    def prompt(self, messages: Sequence[Message], tools: list[dict[str, Any]] | None = None) -> list[int]:
        return self.prompt_with_images(messages, tools)[0]

    def prompt_with_images(
        self, messages: Sequence[Message], tools: list[dict[str, Any]] | None = None
    ) -> tuple[list[int], tuple[Image, ...]]:
        """The tokens that precede the next answer, as in training: a control token that a person spells is text."""
        try:
            return self.chat_format.prompt(Conversation(list(messages), [], tools), self.context, escape_answers=False)
        except BadRow as error:
            raise UserError(f"This conversation cannot be given to the model: {error}") from None

    def raw_prompt(self, text: str) -> list[int]:
        try:
            return self.chat_format.raw_prompt(text)
        except BadRow as error:
            raise UserError(f"This prompt cannot be given to the model: {error}") from None

    def decode(self, ids: list[int]) -> str:
        return self.vocabulary.decode(ids)

    @contextmanager
    def loaded(self) -> Iterator[Any]:
        """As a transformers model."""
        with self.running() as storage:
            yield import_module("strop.models.hf.inference").load(self.backend, storage)

    @property
    def dtype(self) -> Any:
        """The run's, if this machine's GPU has it."""
        hardware = detect_hardware()
        return hardware.arithmetic("auto" if self.job.dtype == "bf16" and hardware.capability else self.job.dtype)

    @contextmanager
    def running(self) -> Iterator[Storage]:
        """How to load it on this machine's GPU."""
        hardware = detect_hardware()
        storage = Storage(self.job.weights, DTYPES[self.dtype], hardware.device)
        try:
            with torch.no_grad(), form("triton" if hardware.uses_triton(storage.dtype) else "plain"):
                yield storage
        except torch.OutOfMemoryError:
            raise OutOfMemory(
                f"The {hardware.name} ran out of memory. Free it, or set CUDA_VISIBLE_DEVICES= to use the CPU."
            ) from None


class Resident(str):
    """The name of a model that `strop.load` keeps in memory. It passes through a job as any name does."""

    revision: str | None = None  # its commit on the Hub
    subject: Trained
    generator: "Generator"
    model: "Model | None" = None  # the same weights, if they can score too

    def holds(self, checkpoint: Checkpoint, weights: str, dtype: str) -> bool:
        own = self.subject
        same_dtype = dtype in ("auto", own.job.dtype, own.dtype)
        return checkpoint == own.checkpoint and weights == own.job.weights and same_dtype

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, or another process, gets the name alone."""
        return str, (str(self),)


def with_new_tokens(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """With rows in its embedding and head for the job's --add-tokens, if there are any."""
    return replace(checkpoint, new_tokens=new_tokens(job)) if job.add_tokens else checkpoint


def trained(name: str, weights: str | None = None, saved: Path | None = None, revision: str | None = None) -> Trained:
    """The model, adapter or run called `name`, with its base's weights in the format `weights` if that is given.

    `saved` is a tokenizer and template in place of its own.
    """
    if isinstance(name, Resident):
        own = replace(name.subject, saved=saved or name.subject.saved, resident=name)
        return replace(own, job=replace(own.job, weights=weights or own.job.weights))  # type: ignore[arg-type]
    checkpoint, job, of_run = find(name, revision=revision), Job(name), False
    if checkpoint.adapter:
        folder = fetch(name, [JOB, RECORD, GENERATION], revision)
        began = read(folder / RECORD).get("model") if (folder / RECORD).exists() else None
        of_run = (folder / JOB).exists()
        job = read_job(folder / JOB) if of_run else job
        _ = backend_of(checkpoint).adapter  # which refuses a bad one, and completes the config as training did
        # No check of an export could see this, since it would compare with the changed model.
        from_base = os.path.realpath(job.model) == os.path.realpath(checkpoint.name)
        if began and from_base and began != model_digest(replace(checkpoint, adapter=None)):
            log.warning("%s has other weights or another config than %s began from.", checkpoint.name, name)
    asked = replace(job, weights=weights or job.weights)  # type: ignore[arg-type]
    saved = saved or saved_tokenizer(Job(name, revision=revision))
    return Trained(asked, checkpoint, saved, job if of_run and asked != job else None)
