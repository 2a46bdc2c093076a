"""Other trainers, each at its best, behind the methods of `Trainer`.

Their steps run in a bare loop, which is no slower than their own trainers' loops.
"""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from strop.benchmark import batches, peer_mixers, peer_models
from strop.benchmark.arms import Arm, Tuning
from strop.corpus.example import Example, TokenSequence, sequences_of, supervised_tokens, total_tokens
from strop.job import Plan, RunError, UserError
from strop.models.backends import backend_of
from strop.models.checkpoint import Checkpoint
from strop.models.peft.lora import initial_a
from strop.models.peft.targets import adapted
from strop.runtime.hardware import DTYPES, detect_hardware, limit_memory
from strop.training.scorer import Score

_MICRO_BATCH_TOKENS = 4096


class Peer:
    with_tower = False
    upcoming: Callable[[], Sequence[Example]] = tuple  # as in `Scorer`

    def __init__(self, arm: Arm, checkpoint: Checkpoint) -> None:
        """Load the model and give it strop's starting adapter. Call `import_peer` first."""
        if arm.job.add_tokens or arm.job.optimizer == "muon":
            option = "--add-tokens" if arm.job.add_tokens else "--optimizer muon"
            raise UserError(f"The peers are not run with {option}. Leave it out, or use --engine strop.")
        self.hardware, self.engine = detect_hardware(), arm.engine
        self.job = job = replace(arm.job, dtype=self.hardware.arithmetic(arm.job.dtype))  # type: ignore[arg-type]
        self.architecture = arch = backend_of(checkpoint).architecture
        self.plan = Plan(
            memory=arm.plan.memory,
            micro_batch=arm.plan.micro_batch or max(_MICRO_BATCH_TOKENS // job.seq_len, 1),
            recompute=arm.plan.recompute or "none",
        )
        device = self.hardware.device
        limit_memory(device, self.plan.memory_bytes)
        torch.manual_seed(job.seed)

        load = peer_models.with_unsloth if arm.engine == "unsloth" else peer_models.with_transformers
        loaded = load(replace(arm, job=job, plan=self.plan), checkpoint, arch, self.hardware, self.with_tower)
        self.model = loaded.model.train()
        self.tuning: Tuning = arm.tuning if loaded.packs or job.data == () else replace(arm.tuning, packing="padded")
        self._packs, self.adapted = loaded.packs and arm.tuning.packing != "padded", []
        for key, parameter in self.model.named_parameters():
            if ".lora_A." in key:
                module = key.partition(".lora_A.")[0]
                name = peer_models.own_name(module.removeprefix("base_model.model."), arch)
                if projection := getattr(self.model.get_submodule(module), "parameter_name", None):  # of experts
                    name = f"{name.removesuffix('.base_layer')}.{projection}"
                parameter.data.copy_(initial_a(name, len(parameter), parameter.shape[1], job.seed))
                self.adapted.append(name)
        wanted = adapted(job, arch)
        if stray := set(wanted) ^ set(self.adapted):
            raise RunError(f"{arm.engine} adapted other modules than the job names, such as {min(stray)}.")
        self.trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        tables = {module.weight for module in self.model.modules() if isinstance(module, torch.nn.Embedding)}
        tables.add(self.model.get_output_embeddings().weight)
        self._set_up_optimizer({each for each in self.trained if each.ndim > 1} - tables)

    def _set_up_optimizer(self, decayed: set[Any]) -> None:
        job = self.job
        groups = [
            {"params": [each for each in self.trained if each in decayed], "weight_decay": job.weight_decay},
            {"params": [each for each in self.trained if each not in decayed], "weight_decay": 0},
        ]
        # For adamw8bit too: bitsandbytes' launches a kernel for each tensor, and is the slower.
        self._optimizer = torch.optim.AdamW(groups, job.peak_rate, job.betas, fused=True)
        self._scaler = torch.amp.GradScaler(self.hardware.device.type, enabled=job.dtype == "fp16")
        self.steps = 0
        gc.freeze()  # else a collection that walks the whole heap lands in some step

    @property
    def master_weights(self) -> str:
        """The type in which most of what is trained is kept."""
        return next(name for name, dtype in DTYPES.items() if dtype == max(self.trained, key=Tensor.numel).dtype)

    @property
    def weight_bytes(self) -> int:
        frozen = [parameter for key, parameter in self.model.named_parameters() if ".lora_" not in key]
        scales = [state.absmax for parameter in frozen if (state := getattr(parameter, "quant_state", None))]
        return sum(tensor.nbytes for tensor in frozen + scales)

    def step(self, examples: Sequence[Example], rate: float) -> Score:
        loss, denominator = self.loss(examples, learn=True)
        self._scaler.unscale_(self._optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.trained, self.job.clip or math.inf)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self.steps += 1
        mean, size = torch.stack([loss, norm]).tolist()
        if not math.isfinite(mean if self._scaler.is_enabled() else mean + size):
            raise RunError(f"Step {self.steps} has loss {mean:.4g} and gradient norm {size:.4g}.")
        counts = total_tokens(examples), supervised_tokens(examples)
        return Score(mean, math.nan, *counts, size if math.isfinite(size) else None, 0, denominator)

    def evaluate(self, examples: Sequence[Example]) -> Score:
        self.model.eval()
        with torch.no_grad():
            loss, denominator = self.loss(examples, learn=False)
        self.model.train()
        counts = total_tokens(examples), supervised_tokens(examples)
        return Score(loss.item(), math.nan, *counts, denominator=denominator)

    def loss(self, examples: Sequence[Example], learn: bool) -> tuple[Tensor, int]:
        """The mean loss, and how many terms it is the mean of. With `learn`, its gradient is accumulated."""
        sequences = sequences_of(examples)
        device, mixed = self.hardware.device, len(set(map(len, sequences))) > 1
        supervised = sum(int(sequence.loss_mask[1:].sum()) for sequence in sequences)
        count, total = torch.tensor(supervised, device=device), torch.zeros((), device=device)
        options: dict[str, Any] = {"num_items_in_batch": count, "use_cache": False}
        if self.engine == "liger" and self.plan.recompute == "none":
            options["chunk_mem_const"] = 16  # by default its loss saves memory in slices too thin to fill the GPU
        if self.model.config._attn_implementation == "varlen":
            options["max_length_q"] = self.job.seq_len
        with peer_mixers.backends(mixed):
            for batch in self._batches(sequences, mixed):
                with torch.autocast(device.type, DTYPES[self.job.dtype], enabled=self.job.dtype != "fp32"):
                    loss = self.model(**batch, **options).loss
                if learn:
                    self._scaler.scale(loss).backward()
                total += loss.detach()
        return total, supervised

    def _batches(self, sequences: Sequence[TokenSequence], mixed: bool) -> list[dict[str, Any]]:
        capacity, device = (self.plan.micro_batch or 1) * self.job.seq_len, self.hardware.device

        def sent(batch: batches.Batch) -> dict[str, Any]:
            return {name: torch.from_numpy(array).to(device) for name, array in batch.items()}

        if not (mixed and self._packs):
            return [sent(batch) for batch in batches.padded(sequences, capacity)]
        result = []
        for batch, lengths in batches.packed(sequences, capacity):
            result.append(sent(batch))
            if self.engine == "unsloth":
                result[-1]["packed_seq_lengths"] = torch.tensor(lengths, dtype=torch.int32)
            elif not self.architecture.lacking:
                ends = torch.tensor([0, *lengths]).cumsum(0)
                result[-1] |= {"cu_seq_lens_q": ends.to(device, torch.int32), "host_ends": ends}
        return result
