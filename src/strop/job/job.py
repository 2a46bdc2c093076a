"""The job: what is trained, on what data, and how."""

import os
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, fields, replace
from itertools import islice
from typing import Any, Literal, Self

from strop.job.errors import UserError
from strop.job.functions import name_of
from strop.job.objectives import DEFAULTS, ONLINE, PREFERENCES, TAKEN_BY, GrpoLoss, ObjectiveName, ObjectiveOptions
from strop.job.settings import Settings, flag, option
from strop.job.source import bare_config

ADAPTER_OPTIONS = ("rank", "alpha", "dropout", "targets")
MAX_WEIGHT = 1000  # of a source of data
# Pairs of ways to say one thing. A flag or a sweep for one wins over a file's value for the other.
RIVALS = {"epochs", "steps"}, {"holdout", "eval_data"}
Weights = Literal["bf16", "nf4", "figquant", "figquant-classic", "fp8"]
# Names of files, folders or Hub data sets; or, from Python, the rows themselves.
Data = tuple[str, ...] | Iterable[Mapping[str, Any]]
# Names, as of a file or of a function in one; or, from Python, the functions themselves.
Functions = tuple[str | Callable[..., Any], ...]


class _Keywords(Settings):
    """Remembers a constructor's keywords, so that `weights="bf16"` can be told from leaving it out."""

    __slots__ = ("_keywords",)  # which keeps them out of vars(job)
    _keywords: set[str] | None

    def __new__(cls, *values: Any, **keywords: Any) -> Self:
        self = super().__new__(cls, **keywords)
        copied = len(keywords) == len(fields(cls))  # type: ignore[arg-type]  # dataclasses.replace names every field
        object.__setattr__(self, "_keywords", None if copied else set(keywords))
        return self

    def __getstate__(self) -> tuple[dict[str, Any], set[str] | None]:
        return vars(self), self._keywords

    def __setstate__(self, state: tuple[dict[str, Any], set[str] | None]) -> None:
        vars(self).update(state[0])
        object.__setattr__(self, "_keywords", state[1])


@dataclass(frozen=True)
class Job(_Keywords):
    """What is trained. The same job is the same experiment on any machine."""

    model: str = option(help="a Hub name, a checkpoint folder, a run folder, or a config to train from scratch")
    data: Data = option((), help="files, folders or Hub data sets")
    _: KW_ONLY

    revision: str | None = option(None, help="branch, tag or commit of a model on the Hub (default: its newest)")
    method: Literal["lora", "dora", "full"] = option(
        "lora", help="what is trained: LoRA or DoRA adapters, or every weight"
    )
    weights: Weights = option("bf16", help="how frozen weights are stored; bf16 means unquantised, in --dtype")
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = option(
        "auto", help="compute dtype; auto is bf16, or fp16 on older GPUs, or fp32 without a CUDA GPU"
    )
    rank: int = option(16, help="rank of each adapter", at_least=1, at_most=4096)
    alpha: float | None = option(None, help="adapters are scaled by alpha / rank (default: twice the rank)", above=0)
    dropout: float = option(0.0, help="share of an adapter's inputs that is dropped", at_least=0, below=1)
    targets: tuple[str, ...] = option(("all",), help="linear layers to adapt: attn, attn+mlp, all or NAME,NAME")

    add_tokens: tuple[str, ...] = option(
        (), help="special tokens to add, whose rows of the embedding and head are trained"
    )

    objective: ObjectiveName = option(
        "sft", help="what is minimised: sft is supervised, grpo and gkd sample answers, and the others take preferences"
    )
    beta: float | None = option(
        None, help="scale of a preference loss (default: 0.1; for simpo 2.5), or of grpo's KL term (0)", at_least=0
    )
    label_smoothing: float | None = option(
        None, help="for dpo and simpo: share of the pairs taken to be the wrong way round", at_least=0, below=0.5
    )
    sft_weight: float | None = option(
        None, help="of the chosen answers' cross-entropy in a preference loss (default: 0; for orpo 1)", at_least=0
    )
    margin: float | None = option(None, help="that simpo asks between the rewards (default: 1.375)", at_least=0)

    reward: Functions = option((), help="for grpo: match, code, json or FILE.py:FUNCTION; several are added up")
    reward_weights: tuple[float, ...] = option((), help="one for each --reward (default: all 1)")
    grpo_loss: GrpoLoss | None = option(None, help="how grpo averages over tokens and answers (default: dapo)")
    teacher: str | None = option(None, help="for gkd: the model whose distribution is learned")
    samples: int | None = option(
        None, help="answers to each prompt (default: 8 for grpo, 1 for gkd)", at_least=1, at_most=10_000
    )
    max_tokens: int | None = option(None, help="longest sampled answer, in tokens (default: 512)", at_least=1)
    temperature: float | None = option(None, help="of the sampled answers (default: 1)", at_least=0.01, at_most=100)
    tools: Functions = option((), help="FILE.py, whose functions the model may call while it answers")
    max_turns: int | None = option(None, help="the model's turns in an answer with --tools (default: 8)", at_least=1)
    run_code: bool = option(False, help="allow --reward code, and the Python files that --config names")

    seq_len: int = option(2048, help="longest example, in tokens", at_least=2, at_most=2**24)
    batch: int = option(
        16, help="conversations, pairs, prompts, or windows of raw text, per optimiser step", at_least=1
    )
    epochs: float | None = option(None, help="passes over the data (default: 1)", above=0)
    steps: int | None = option(None, help="optimiser steps, repeating the data as needed", at_least=1)
    lr: float | None = option(
        None,
        help="peak learning rate (default: 2e-4 for lora; for full 2e-5, or 4e-4 from a config; half as much for "
        "gkd, and 20 times less for preferences and grpo)",
        at_least=0,
    )
    schedule: Literal["constant", "linear", "cosine"] = option("cosine", help="how the rate falls after warm-up")
    warmup: int | None = option(None, help="steps over which the rate rises (default: 3% of all)", at_least=0)
    weight_decay: float = option(0.0, help="decoupled weight decay", at_least=0)
    betas: tuple[float, float] = option((0.9, 0.999), help="Adam's two decay rates", at_least=0, below=1)
    clip: float = option(1.0, help="largest gradient norm; 0 turns clipping off", at_least=0)
    optimizer: Literal["adamw", "adamw8bit", "muon"] = option(
        "adamw", help="adamw8bit keeps each moment in a byte; muon is for --method full"
    )
    seed: int = option(0, help="seeds new weights, the order of examples and dropout", at_least=0)

    loss_on: Literal["assistant", "last", "all"] = option("assistant", help="which turns are supervised")
    template: str | None = option(None, help="a Jinja chat template file, or a built-in name (default: the model's)")
    system: str | None = option(None, help="a system prompt for the rows that have none")
    image_tokens: int | None = option(
        None, help="the most tokens of one image, which is scaled to fit (default: the model's)", at_least=1
    )
    tokenizer: str | None = option(None, help="a Hub name or a folder (default: the model's)")
    columns: tuple[str, ...] = option((), help="which column plays which part, as PART=COLUMN")
    max_rows: int | None = option(None, help="read only this many rows of the data", at_least=1)
    skip_bad_rows: bool = option(False, help="skip and count rows that cannot be read, instead of stopping")
    holdout: float = option(0.0, help="fraction of the examples withheld to measure loss on", at_least=0, below=1)
    eval_data: Data = option((), help="data to measure held-out loss on")
    eval_every: int | None = option(None, help="steps between evaluations (default: at each save)", at_least=1)
    patience: int | None = option(None, help="stop after this many evaluations with no new lowest loss", at_least=1)

    save_every: int | None = option(None, help="steps between checkpoints (default: ten minutes' worth)", at_least=1)
    keep: int = option(2, help="how many of the newest checkpoints are kept", at_least=1)
    track: tuple[Literal["trackio", "wandb", "tensorboard"], ...] = option((), help="trackers that get the metrics")
    push: str | None = option(None, help="a private Hub repository that gets the run at each save and at the end")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epochs is not None and self.steps is not None:
            raise UserError("--epochs and --steps both say how long to train. Give one of them.")
        if self.holdout and self.eval_data != ():
            raise UserError("--holdout and --eval-data both say what to measure loss on. Give one of them.")
        if self.method == "full" and self.weights not in ("bf16", "fp8"):
            raise UserError(f"--weights {self.weights} is for frozen weights, and --method full has none. Drop one.")
        if self.optimizer == "muon" and self.method != "full":
            raise UserError("--optimizer muon trains whole matrices. Add --method full, or leave the option out.")
        if any(not token.strip() for token in self.add_tokens):
            raise UserError("--add-tokens has one that is only white space. Give each as text, such as '<|yes|>'.")
        if self.add_tokens and self.objective == "gkd":
            raise UserError("--objective gkd needs the teacher's vocabulary. Leave --add-tokens out.")
        self._check_objective()

    def _check_objective(self) -> None:
        objective, options = self.objective, self.objective_options
        for name, takers in TAKEN_BY.items():
            if getattr(self, name) != getattr(Job, name) and objective not in takers:
                raise UserError(
                    f"--objective {objective} has no {flag(name)}, which is for {', '.join(takers)}. Drop one."
                )
        if objective != "sft" and self.loss_on == "all":
            raise UserError(f"--objective {objective} learns from last answers alone. Leave --loss-on out.")
        if objective in PREFERENCES and not options.beta:
            raise UserError(f"--objective {objective} learns nothing with --beta 0. Give a number above 0.")
        if objective == "kto" and self.batch < 2:
            raise UserError("--objective kto compares each row with the others of its step. Use --batch 2 or more.")
        if objective == "grpo" and options.samples < 2:
            raise UserError("--objective grpo compares the answers to a prompt. Use --samples 2 or more.")
        if objective in ONLINE and options.max_tokens >= self.seq_len:
            raise UserError(
                f"--seq-len {self.seq_len} must hold a prompt and an answer of --max-tokens {options.max_tokens}. "
                "Raise the first, or lower the second."
            )

    @property
    def objective_options(self) -> ObjectiveOptions:
        given = {name: value for name in ObjectiveOptions._fields if (value := getattr(self, name)) is not None}
        return ObjectiveOptions(**DEFAULTS[self.objective] | given)

    @property
    def peak_rate(self) -> float:
        if self.lr is not None:
            return self.lr
        if self.objective == "gkd":
            return 1e-4 if self.method != "full" else 1e-5
        if self.objective != "sft":
            return 1e-5 if self.method != "full" else 1e-6
        if self.method != "full":
            return 2e-4
        return 2e-5 if bare_config(self.model) is None else 4e-4

    @property
    def stored_weights(self) -> Weights:
        """Full training in FP8 rounds only the matmuls' operands."""
        return "bf16" if self.method == "full" else self.weights

    @property
    def lora_alpha(self) -> float:
        return 2.0 * self.rank if self.alpha is None else self.alpha


def with_objective(job: Job, objective: ObjectiveName) -> Job:
    """With that objective's default options."""
    return replace(job, objective=objective, **{name: getattr(Job, name) for name in TAKEN_BY})


def require_named_functions(job: Job) -> None:
    """For a job that goes to other processes, which have to import its functions."""
    for name in ("reward", "tools"):
        for function in filter(callable, getattr(job, name)):
            with suppress(pickle.PicklingError, AttributeError, TypeError):
                if b"__main__" not in pickle.dumps(function):
                    continue
            raise UserError(
                f"{flag(name)} {name_of(function)} cannot be imported by another process. Put it in a file, and give "
                "FILE.py:FUNCTION."
            )


def is_copy(job: Job) -> bool:
    return job._keywords is None


def given_options(job: Job) -> set[str]:
    """Those that were named when the job was made, or are off their defaults."""
    changed = {field.name for field in fields(job) if getattr(job, field.name) != field.default}
    return changed | (job._keywords or set())


def weighted(name: str) -> tuple[str, float]:
    """A source's name without its `:weight=X`, and X."""
    if os.path.exists(os.path.expanduser(name)) or not (found := re.search(":weight=([^:]*)", name)):
        return name, 1.0
    with suppress(ValueError):
        if 0 < (weight := float(found[1])) <= MAX_WEIGHT:
            return name.replace(found[0], "", 1), weight
    raise UserError(f"{name}: the weight must be a number above 0, and at most {MAX_WEIGHT}. Write DATA:weight=2.5.")


def same_names(first: Data, second: Data) -> bool:
    """Whether both name the same files or Hub data sets. Rows from Python have no names."""
    names = [
        [os.path.realpath(os.path.expanduser(weighted(each)[0])) for each in data if isinstance(each, str)]
        for data in (first, second)
        if isinstance(data, tuple)
    ]
    return len(names) == 2 and bool(names[0]) and names[0] == names[1]


def rereadable(job: Job, past_limit: bool = False) -> Job:
    """With the rows of any iterator kept: as far as the job reads them, or all."""
    if isinstance(job.data, Iterator):
        job = replace(job, data=list(islice(job.data, None if past_limit else job.max_rows)))
    return replace(job, eval_data=list(job.eval_data)) if isinstance(job.eval_data, Iterator) else job
