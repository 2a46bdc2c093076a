"""From a job and its hardware to the fastest plan that fits, or a leaner one that is nearly as fast."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product, takewhile
from typing import Any, NamedTuple

import numpy as np

from strop.corpus.example import TokenSequence
from strop.corpus.forest import merged
from strop.job import Job, Plan, UserError
from strop.job.errors import DoesNotFit
from strop.job.objectives import ONLINE
from strop.job.resolved import ResolvedPlan
from strop.job.settings import as_flags
from strop.kernels.delta_chunks import DELTA_HEAD_DIMS
from strop.kernels.launch import cdiv, round_up
from strop.models.architecture import DeltaConfig
from strop.models.backend import Backend
from strop.planning.memory import estimate, mlp_tokens, on_host
from strop.planning.rates import Rates, likely_rates
from strop.planning.sampling import Sampling, frozen_bytes, frozen_model, frozen_seconds
from strop.planning.speed import (
    balances,
    computed_positions,
    micro_batches,
    step_seconds,
    suits_fp8_head,
    waits_on_python,
)
from strop.planning.vision import tower_bytes, tower_seconds, trains_tower
from strop.runtime.hardware import DTYPES, Hardware

# A larger micro-batch than this takes more memory and no less time.
_CPU_TOKENS, _GPU_TOKENS = 2048, 16384
_OFFLOADING = 1.05  # how much faster a plan must seem, to be worth the pinned memory and Python of offloading
_SAVING = 1.005  # likewise for each kind of saving, which all take some time on the host
_NEARLY = 1.02  # how much slower than the fastest a leaner plan may be, unless --memory says how much to use


class _Savings(NamedTuple):
    share: bool
    trunk: bool
    skip: bool


_Series = tuple[ResolvedPlan, ...]  # plans that differ only in recomputing ever more layers


@dataclass(frozen=True)
class Planner:
    job: Job
    plan: Plan  # what the user pinned
    backend: Backend
    hardware: Hardware
    max_tokens: int  # of a step, on all GPUs together
    sample: Sequence[Sequence[TokenSequence]] = ()  # a few of its steps, which show what sharing would save
    graphs: bool = True  # whether the trainer may have any

    def __post_init__(self) -> None:
        object.__setattr__(self, "job", replace(self.job, weights=self.backend.checkpoint.held_as(self.job.weights)))

    @property
    def budget(self) -> int:
        return min(self.plan.memory_bytes or self.hardware.memory, self.hardware.memory)

    def needs(self, resolved: ResolvedPlan) -> int:
        return sum(self.parts(resolved).values())

    def parts(self, resolved: ResolvedPlan) -> dict[str, int]:
        """Bytes on each GPU. Where the generator's cache takes turns with the activations, only its excess counts."""
        parts = self._without_cache(resolved)
        if not (sampling := self._sampling):
            return parts
        if self.keeps_cache(resolved):
            return parts | {"cache": sampling.ideal_bytes}
        cache = min(max(self._beside_weights(resolved), sampling.least_bytes), sampling.ideal_bytes)
        return parts | {"cache": max(cache - parts["activations"] - parts["logits"], 0)}

    def keeps_cache(self, resolved: ResolvedPlan) -> bool:
        """Whether the generator's cache stays through a step, and with it the generator's graphs."""
        ideal = self._sampling.ideal_bytes if self._sampling else 0
        return resolved.graphs or sum(self._without_cache(resolved).values()) + ideal <= self.budget

    def seconds(self, resolved: ResolvedPlan, rates: Rates, sequences: Sequence[TokenSequence]) -> float:
        """Of a step."""
        seconds = step_seconds(self.job, self.backend, resolved, rates, sequences)
        if resolved.image_tokens:
            seconds += tower_seconds(self.job, self.backend, rates, sequences) / resolved.gpus
        if self.frozen_model:
            seconds += frozen_seconds(*self.frozen_model, resolved, rates, sequences)
        if self._sampling:
            tables_on_gpu = resolved.offload == "none" or self.job.method == "full"
            graphs = tables_on_gpu and resolved.attention != "plain" and not self.backend.architecture.lacking
            memory = self._beside_weights(resolved)
            seconds += self._sampling.seconds(memory, graphs, rates, sequences[:: resolved.gpus])
        return seconds

    @cached_property
    def frozen_model(self) -> tuple[Job, Backend] | None:
        return frozen_model(self.job, self.backend)

    @cached_property
    def _image_tokens(self) -> int:
        images = (image for step in self.sample for sequence in step for image in sequence.images)
        return max((image.tokens for image in images), default=0) if self.backend.architecture.vision else 0

    @cached_property
    def _sampling(self) -> Sampling | None:
        if self.job.objective not in ONLINE:
            return None
        lengths = [len(each) for each in self.sample[0]] if self.sample else [self.job.seq_len]
        return Sampling(self.job, self.backend, bool(self.hardware.capability), lengths[:: self.hardware.count])

    def _without_cache(self, resolved: ResolvedPlan) -> dict[str, int]:
        parts, options = estimate(self.job, self.backend, resolved), self.job.objective_options
        if resolved.image_tokens:
            parts["vision"] = tower_bytes(self.job, self.backend, resolved)
        if self.frozen_model:
            answers = self.job.batch * options.samples * options.max_tokens if self.job.teacher else 0
            parts["teacher" if self.job.teacher else "reference"] = frozen_bytes(*self.frozen_model, resolved, answers)
            if resolved.image_tokens:
                parts["vision"] += tower_bytes(*self.frozen_model, resolved)
        return parts

    def _beside_weights(self, resolved: ResolvedPlan) -> int:
        """What the cache and the activations have between them."""
        parts = self._without_cache(resolved)
        return self.budget - sum(parts.values()) + parts["activations"] + parts["logits"]

    def resolved_plans(self) -> Iterator[ResolvedPlan]:
        """The fastest plan that should fit, then ever leaner ones to fall back on."""
        resolved, _ = self.choose()
        if self.needs(resolved) > 1.15 * self.budget:  # nearer than that, the GPU has the last word
            raise DoesNotFit(
                f"This job needs about {self.needs(resolved) / 2**30:.1f} GiB, and has {self.budget / 2**30:.1f} GiB "
                f"on the {self.hardware.name}. It would fit with {', or '.join(self.cures())}."
            )
        yield resolved
        candidates = self._candidates(False, _Savings(resolved.share, resolved.trunk > 0, resolved.skips))
        leanest = candidates[-1][-1]
        while not resolved.shard and resolved != leanest:  # processes that share weights cannot each fall back alone
            if resolved.offload != "none":  # what has moved to the host stays there
                candidates = [series for series in candidates if series[0].offload != "none"]
            memory = self.needs(resolved) - max((self.needs(resolved) - self.needs(leanest)) // 4, 1)
            resolved = self._fastest(candidates, memory) or leanest
            yield resolved

    def choose(self) -> tuple[ResolvedPlan, bool]:
        """The fastest plan that fits, or else the leanest; and whether any fits."""
        ways, can_shard = [bool(self.plan.shard)], "shard" not in self.backend.unsupported and not self._sampling
        if self.plan.shard:
            self.backend.require("shard")
            if self._sampling:
                raise UserError(f"--objective {self.job.objective} samples from whole models. Leave --shard out.")
        elif self.plan.shard is None and self.hardware.count > 1 and can_shard:
            ways.append(True)  # second, since far less has to travel between whole copies
        for shard in ways:
            by_savings = [
                self._candidates(shard, savings) for savings in self._savings if not (shard and savings.trunk)
            ]
            if fitting := {found: each for each in by_savings if (found := self._fastest(each, self.budget))}:
                fastest = min(fitting, key=self._cost) if len(fitting) > 1 else next(iter(fitting))
                return self._leanest_like(fastest, fitting[fastest]), True
        return by_savings[0][-1][-1], False

    def cures(self) -> list[str]:
        """Changes of which each would make the job fit: the least of each kind, and pairs if no single one does."""
        job, hardware = self.job, self.hardware

        def fits(gpus: int = hardware.count, **changes: Any) -> bool:
            changed: dict[str, Any] = {"job": replace(job, **changes), "hardware": replace(hardware, count=gpus)}
            planner = replace(self, plan=Plan(memory=self.plan.memory), sample=(), **changed)
            vars(planner)["_image_tokens"] = self._image_tokens
            return planner.choose()[1]

        if fits():
            return ["no plan option pinned"]
        smaller: list[dict[str, Any]] = [{"weights": "nf4"}] if job.weights in ("bf16", "fp8") else []
        if job.method == "full":
            smaller = [{"method": "lora"} | ({"optimizer": "adamw"} if job.optimizer == "muon" else {})]
        more = next(([f"--gpus {n}"] for n in (2, 4, 8) if n > hardware.count and hardware.capability and fits(n)), [])
        kinds: list[list[dict[str, Any]]] = [
            [{"optimizer": "adamw8bit"}],
            [
                {"seq_len": job.seq_len >> n}
                for n in range(1, 20)
                if job.seq_len >> n >= max(128, 2 * job.objective_options.max_tokens)
            ],
            [{"rank": job.rank >> n} for n in range(1, 12) if job.rank >> n >= 4],
        ]
        for tried in ([smaller, *kinds], [[first | second for first in smaller for second in kind] for kind in kinds]):
            if found := list(filter(None, (next((each for each in kind if fits(**each)), None) for kind in tried))):
                return [as_flags(each) for each in found] + more
        return more or ["a smaller model", "more memory"]

    def _fastest(self, candidates: list[_Series], memory: int) -> ResolvedPlan | None:
        """Of each series' first plan that fits. Fixed costs can make a larger micro-batch repay recomputing."""

        def fits(resolved: ResolvedPlan) -> bool:
            return self.needs(resolved) <= memory

        if fits(candidates[0][0]):
            return candidates[0][0]
        found = [each[index] for each in candidates if (index := bisect_left(each, True, key=fits)) < len(each)]
        return min(found, key=self._cost, default=None)

    def _leanest_like(self, fastest: ResolvedPlan, candidates: list[_Series]) -> ResolvedPlan:
        """With the smallest micro-batch that is nearly as fast. Nothing more is recomputed or offloaded for it."""
        if self.plan.memory or not self.hardware.capability:
            return fastest
        alike = (x for each in candidates for x in each if x.recomputed == fastest.recomputed)
        smaller = [x for x in alike if x.offload == fastest.offload and x.capacity < fastest.capacity]
        limit = _NEARLY * self._cost(fastest) if smaller else 0
        return min([fastest, *takewhile(lambda x: self._cost(x) <= limit, smaller)], key=self.needs)

    def _cost(self, resolved: ResolvedPlan) -> float:
        # Without a sample, two of the largest micro-batches on each GPU stand for the step.
        largest = max(_GPU_TOKENS if self.hardware.capability else _CPU_TOKENS, self.job.seq_len)
        steps = self._steps or [self._full_rows(min(self.max_tokens, 2 * self.hardware.count * largest))]
        seconds = sum(self.seconds(resolved, likely_rates(self.hardware), step) for step in steps)
        seconds *= _SAVING ** (resolved.share + bool(resolved.trunk) + resolved.skips)
        return seconds * _OFFLOADING if resolved.offload == "all" else seconds

    @cached_property
    def _steps(self) -> Sequence[Sequence[TokenSequence]]:
        """That plans are compared on. Groups of full-length answers are alike, so a few micro-batches of them do."""
        if not (self._sampling and self.sample):
            return self.sample
        samples, step = self.job.objective_options.samples, self.sample[0]
        return [step[: samples * self.hardware.count * cdiv(2 * _GPU_TOKENS, samples * len(step[0]))]]

    @cached_property
    def _savings(self) -> list[_Savings]:
        """Those that the sample has enough of to be worth predicting. The plainest comes first."""
        if self.plan.share == "prefixes":
            self.backend.require("share")
        if "share" in self.backend.unsupported or not self.sample:
            return [_Savings(self.plan.share == "prefixes", False, False)]
        sequences = [sequence for step in self._steps for sequence in step]
        tokens, distinct = sum(map(len, sequences)), [merged(step).tokens for step in self._steps]
        shares = [self.plan.share == "prefixes"]
        if self.plan.share is None and sum(distinct) < 0.98 * tokens:
            shares.append(True)
        # A trunk has no recurrent state, and only a step of several micro-batches needs one.
        model = self.backend.architecture
        trunks = len(model.attentions) == model.layers and max(distinct) > self.job.seq_len
        skips = sum(sequence.supervised + 1 for sequence in sequences) < 0.95 * tokens
        trunks &= not (self._image_tokens and model.two_way_images)
        if balances(self.job, model):
            trunks = skips = False
        every = map(_Savings._make, product(shares, (False, True), (False, True)))
        return [each for each in every if (not each.trunk or (each.share and trunks)) and (not each.skip or skips)]

    def _full_rows(self, tokens: int) -> list[TokenSequence]:
        lengths = [min(self.job.seq_len, tokens - start) for start in range(0, tokens, self.job.seq_len)]
        return [TokenSequence.unmasked(np.zeros(length, np.int32)) for length in lengths]

    def _candidates(self, shard: bool, savings: _Savings) -> list[_Series]:
        """A series for each size of micro-batch and each offload. The last plan of all is the leanest."""
        job, plan, hardware, model = self.job, self.plan, self.hardware, self.backend.architecture
        eager, attention = self.kernels()
        deltas = {block.mixer.head_dim for block in model.blocks if isinstance(block.mixer, DeltaConfig)}
        capturable = bool(hardware.capability) and attention != "plain" and deltas <= set(DELTA_HEAD_DIMS) and not shard
        capturable &= not (savings.share and deltas)  # whose unrolled trees have any number of tokens
        capturable &= self.graphs and not trains_tower(job, model)  # a graph gives its embeddings no gradient
        if self._sampling:  # graphs keep their memory, so a cache that needs much of it must do without them
            plain = ResolvedPlan(1, job.seq_len, job.seq_len, 0, "none", attention, eager, False, hardware.count)
            capturable &= 2 * self._sampling.ideal_bytes <= self._beside_weights(plain)
        pinned = {"none": 0, "all": model.layers}.get(str(plan.recompute), plan.recompute)
        if isinstance(pinned, int) and pinned > model.layers:
            raise UserError(
                f"--recompute {pinned} is more than the model's {model.layers} layers. Use --recompute all."
            )
        fp8_head = suits_fp8_head(job) and bool(likely_rates(hardware).fp8_gain) and job.dtype == "bf16" and not eager
        fp8_head &= model.vocab_size % 16 == model.hidden_size % 16 == 0
        step_rows = cdiv(self.max_tokens, hardware.count * job.seq_len)

        @cache
        def sized(rows: int) -> ResolvedPlan:
            capacity = min(min(rows, step_rows) * job.seq_len, self.max_tokens)
            resolved = ResolvedPlan(
                rows, job.seq_len, capacity, 0, "none", attention, eager, False, hardware.count, shard
            )
            return self._with_savings(replace(resolved, image_tokens=self._image_tokens, fp8_head=fp8_head), savings)

        def without_graphs(rows: int, recomputed: int, offload: str) -> ResolvedPlan:
            return replace(sized(rows), recomputed=recomputed, offload=offload)

        @cache
        def waits(rows: int) -> bool:
            resolved = replace(without_graphs(rows, model.layers, "none"), gpus=1, share=False, supervised=1.0)
            return waits_on_python(job, self.backend, resolved, hardware, self._full_rows(resolved.capacity))

        def candidate(rows: int, recomputed: int, offload: str, graphs: bool) -> ResolvedPlan:
            # A graph keeps its own memory pool, so the loss cannot reuse that memory. Where memory is short, graphs
            # are only for micro-batches that would otherwise wait on Python.
            resolved = without_graphs(rows, recomputed, offload)
            graphs &= not resolved.trunk and mlp_tokens(resolved, resolved.capacity) == resolved.capacity
            return replace(resolved, graphs=graphs and (not recomputed or waits(rows)))

        most_rows = max(min(step_rows, (_GPU_TOKENS if hardware.capability else _CPU_TOKENS) // job.seq_len), 1)
        sizes = {cdiv(step_rows, cdiv(step_rows, rows)) for rows in range(most_rows, 0, -1)}  # evenly filled
        counts = [pinned] if isinstance(pinned, int) else range(model.layers + 1)
        ways = product(self._offloads(), [plan.micro_batch] if plan.micro_batch else sorted(sizes, reverse=True))
        every = [[candidate(rows, count, offload, capturable) for count in counts] for offload, rows in ways]
        if (last := every[-1][-1]).graphs and last.offload == "all":  # the last resort does without their pool too
            every.append([candidate(last.micro_batch, count, "all", False) for count in counts])
        free = float("inf") if hardware.host_memory is None else hardware.host_memory
        within = [tuple(each for each in series if on_host(job, model, each) <= free) for series in every]
        if not any(within):
            raise UserError(
                f"--offload {plan.offload} needs {on_host(job, model, every[-1][0]) / 2**30:.1f} GiB of host memory, "
                f"and {free / 2**30:.1f} GiB is free. Free some, or leave the option out."
            )
        return list(filter(None, within))

    def _with_savings(self, resolved: ResolvedPlan, savings: _Savings) -> ResolvedPlan:
        """With the longest trunk and the most supervised tokens that the sample's micro-batches have, and some more."""
        resolved = replace(resolved, share=savings.share, trunk=resolved.seq_len if savings.trunk else 0)
        if not (savings.trunk or savings.skip):
            return resolved
        batches = [x for step in self._steps for part in micro_batches(step, self.backend, resolved) for x in part]
        resolved = replace(resolved, trunk=round_up(max(batch.trunk for batch in batches), 256))
        needed = max(len(computed_positions(batch)[1]) for batch in batches)
        return replace(resolved, supervised=min(1.1 * needed / resolved.capacity, 0.99)) if savings.skip else resolved

    def _offloads(self) -> list[str]:
        pinned, frozen = self.plan.offload, self.job.method != "full"
        if pinned not in (None, "none"):
            self.backend.require("offload")
        if pinned == "embeddings" and not frozen:
            raise UserError("--method full trains the embeddings, so they stay on the GPU. Use --offload none or all.")
        if pinned or not self.hardware.capability or self.hardware.unified or "offload" in self.backend.unsupported:
            return [pinned or "none"]
        return ["none", "embeddings", "all"] if frozen and self.backend.architecture.looked_up else ["none", "all"]

    def kernels(self) -> tuple[bool, str]:
        """Whether the plain forms run, and the attention kernel."""
        pinned, hardware, known = self.plan.attention, self.hardware, self.backend.attention_kernels
        eager = bool(self.plan.eager) or not hardware.uses_triton(DTYPES[self.job.dtype])
        if pinned and pinned not in known:
            name = self.backend.checkpoint.name
            raise UserError(f"--attention {pinned} has no kernel for {name}. Use --attention {' or '.join(known)}.")
        if eager or not hardware.modern:
            if pinned not in (None, "plain"):
                raise UserError(
                    f"--attention {pinned} needs an Ampere or later GPU with Triton, and 16-bit arithmetic. "
                    "Use --attention plain, or leave the option out."
                )
            return eager, "plain"
        return eager, pinned or next(each for each in known if each != "cudnn" or hardware.capability == (9, 0))
