"""A scorer with an optimiser: takes steps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from strop.corpus.example import Example, sequences_of
from strop.job import RunError
from strop.kernels.adamw import AdamW
from strop.kernels.launch import form
from strop.planning.speed import micro_batches
from strop.training.micro_batches import MicroBatchRunner, Task
from strop.training.muon import Muon
from strop.training.scorer import Score, Scorer, T

_FP16_SCALE, _FP16_GROWTH_STEPS = 2.0**16, 500


class Trainer(Scorer):
    @cached_property
    def loss_scale(self) -> float:
        return _FP16_SCALE if self.job.dtype == "fp16" else 1.0

    @cached_property
    def optimizer(self) -> AdamW | Muon:
        job, trained = self.job, self.model.parameters
        with self._fitting():
            if job.optimizer == "muon":
                keys = [key for fused in self.backend.architecture.all_linears() for key in fused.keys]
                keys = [key for key in keys if key in trained.shapes]
                return Muon(job, trained, keys, self.group, self.sharded_state)
            in_8bit = job.optimizer == "adamw8bit"
            return AdamW(trained.values, trained.copy, trained.decayed, job.betas, job.weight_decay, in_8bit)

    @property
    def sharded_state(self) -> bool:
        """Whether each process has only its part of what is trained. Adapters are never sharded."""
        return self.resolved.shard and self.job.method == "full"

    def warm_up(self, steps: Sequence[Sequence[Example]] = ()) -> None:
        """Do now what the first step would: make the optimiser's state, and compile. Capture any `steps`' graphs."""
        self.capture(steps)
        for step in steps if self.job.method == "full" else ():
            self.score_reference(step)

    def capture(self, steps: Sequence[Sequence[Example]]) -> None:
        def run(runner: MicroBatchRunner) -> None:
            for step in steps:
                for forest in micro_batches(sequences_of(step), self.backend, self.resolved)[self.group.rank]:
                    runner.capture(forest)

        self._within_memory(run)

    def gradient(self, examples: Sequence[Example]) -> Score:
        """Leave the loss's gradient in `model.parameters.gradients`, times `loss_scale`."""
        loss = self._loss(examples, held_out=False)
        sums = self._summed(Task(loss, self.loss_scale / loss.denominator))
        # The one place in a supervised step where the host waits for the GPU.
        *totals, norm = torch.cat([sums, self.model.parameters.sum_gradients(self.group)[None]]).tolist()
        score = replace(self._score(examples, loss, totals), grad_norm=norm / self.loss_scale)
        if (usage := self.model.storage.usage) and self._runner and loss.sequences:
            score = replace(score, metrics={**score.metrics, **usage.metrics(self.group.all_reduce(self._runner.used))})
        return score

    def step(self, examples: Sequence[Example], lr: float) -> Score:
        """One optimiser step. A loss or gradient that is not finite raises RunError and changes nothing."""
        score = self.gradient(examples)
        while math.isfinite(score.loss) and not math.isfinite(score.grad_norm or 0) and self.loss_scale > 1:
            self.loss_scale /= 2
            score = self.gradient(examples)
        norm = score.grad_norm or 0.0
        if not math.isfinite(score.loss + norm):
            raise RunError(
                f"Step {self.steps + 1} has loss {score.loss:.4g} and gradient norm {norm:.4g}. "
                f"It was not applied. Try {self.hardware.cure_for_overflow(self.job.dtype)}."
            )
        clipping = min(self.job.clip / (norm + 1e-6), 1.0) if self.job.clip else 1.0
        self.steps += 1
        if self.reference and lr:
            self.reference.changed = True
        with form(self.resolved.form):
            self.optimizer.update(self.model.parameters.gradients, clipping / self.loss_scale, self.steps, lr)
            self.model.parameters.on_update()
        if self.job.dtype == "fp16" and self.steps % _FP16_GROWTH_STEPS == 0:
            self.loss_scale *= 2
        return score

    def state_dict(self) -> dict[str, Tensor]:
        """Views of everything that steps change, under names that no plan affects. An adapter has PEFT's keys."""
        trained = self.model.parameters
        state = trained.named() | {"steps": torch.tensor(self.steps), "loss_scale": torch.tensor(self.loss_scale)}
        if isinstance(self.optimizer, Muon):
            return state | self.optimizer.state_dict()
        for name, moment in self.optimizer.moments.items():
            state |= {f"{name}.{key}": x for key, x in trained.named(moment).items()}
        for name, scales in self.optimizer.scales.items():
            state |= {f"{name}.{key}": x for key, x in trained.named_blocks(scales).items()}
        return state

    def restore(self, read: Callable[[str], Tensor]) -> None:
        """Take on a `state_dict`, given by key."""
        for key, view in self.state_dict().items():
            view.copy_(read(key))
        self.steps, self.loss_scale = int(read("steps")), float(read("loss_scale"))
        self.model.parameters.restored()
        if self.reference:
            self.reference.changed = True

    def _compile_also(self) -> None:
        # Kernels are only compiled now, but Muon's PyTorch operations would run, on garbage.
        update = self.optimizer.update_others if isinstance(self.optimizer, Muon) else self.optimizer.update
        update(self.model.parameters.gradients, 1.0, 1, 0.0)

    def _within_memory(self, work: Callable[[MicroBatchRunner], T]) -> T:
        _ = self.optimizer  # first, since no leaner plan makes its state smaller
        return super()._within_memory(work)
