"""Other trainers, each at its best, behind the methods of `Learner`.

Their steps run in a bare loop, which is no slower than their own trainers' loops.
"""

import gc
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from strop.corpus.document import Document
from strop.job import Plan, RunError, UserError
from strop.models.adapters import initial_a, short_names, targeted
from strop.models.checkpoint import Checkpoint
from strop.models.families import architecture
from strop.training.card import DTYPES, confine, this_card
from strop.training.learner import Score
from strop.workflows.benchmark import batches
from strop.workflows.benchmark.arms import Arm

_LIBRARIES = {"hf": ["peft"], "liger": ["peft", "liger_kernel.transformers"], "unsloth": ["unsloth"]}
_PASS_TOKENS = 4096


def import_peer(arm: Arm, checkpoint: Checkpoint) -> None:
    """Import all that the peer will need. Unsloth must come before transformers, and patches the whole process."""
    if arm.engine != "hf" and not torch.cuda.is_available():
        raise UserError(f"{arm.engine} needs a CUDA card.")
    if arm.plan.recompute not in (None, 0, "none", "all"):
        raise UserError(f"{arm.engine} recomputes all layers or none. Use --recompute all or none.")
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    os.environ["UNSLOTH_BLOCK_COMPILE"] = str(int(bool(arm.tuning.compile)))
    os.environ["UNSLOTH_SDPA_PACKED_SEGMENTS"] = str(int(arm.tuning.packing != "masked"))
    family = checkpoint.config["model_type"]
    libraries = _LIBRARIES[arm.engine] + ["bitsandbytes"] * (arm.job.weights == "nf4")
    libraries += [f"transformers.models.{family}.modeling_{family}"]
    for library in libraries + ["torch._inductor.compile_fx"] * bool(arm.tuning.compile):
        try:
            import_module(library)
        except ModuleNotFoundError as error:
            raise UserError(f"{arm.engine} needs {error.name}. Install strop[peers], or unsloth.") from None


class Peer:
    def __init__(self, arm: Arm, checkpoint: Checkpoint) -> None:
        """Load the model and give it strop's starting adapter. Call `import_peer` first."""
        self.card, self.engine, self.tuning = this_card(), arm.engine, arm.tuning
        self.job = job = replace(arm.job, dtype=self.card.arithmetic(arm.job.dtype))  # type: ignore[arg-type]
        self.architecture = shape = architecture(checkpoint.config, checkpoint.name)
        self.plan = Plan(
            memory=arm.plan.memory,
            micro_batch=arm.plan.micro_batch or max(_PASS_TOKENS // job.seq_len, 1),
            recompute=arm.plan.recompute or "none",
        )
        device = self.card.device
        confine(device, self.plan.memory_bytes)
        torch.manual_seed(job.seed)
        # What flash-attn does for transformers, PyTorch's own copy of it does here.
        fit = self.card.modern and job.dtype != "fp32" and not any(each.window for each in shape.attentions)
        self._varlen = fit and arm.engine != "unsloth" and arm.tuning.packing == "packed" and job.data != ()

        names = targeted(job.targets, shape.all_linears())
        targets = short_names(names) if targeted(short_names(names), shape.all_linears()) == names else names
        self.model = (self._unsloth if arm.engine == "unsloth" else self._transformers)(checkpoint.name, targets)
        self.adapted = []
        for key, parameter in self.model.named_parameters():
            if ".lora_A." in key:
                name = key.removeprefix("base_model.model.").partition(".lora_A.")[0]
                parameter.data.copy_(initial_a(name, job.rank, parameter.shape[1], job.seed))
                self.adapted.append(name)
        self.trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(
            self.trained, job.peak_rate, job.betas, weight_decay=job.weight_decay, fused=True
        )
        self._scaler = torch.amp.GradScaler(device.type, enabled=job.dtype == "fp16")
        self.steps = 0
        gc.freeze()  # else a collection that walks the whole heap lands in some step

    @property
    def weight_bytes(self) -> int:
        frozen = [parameter for parameter in self.model.parameters() if not parameter.requires_grad]
        scales = [state.absmax for parameter in frozen if (state := getattr(parameter, "quant_state", None))]
        return sum(tensor.nbytes for tensor in frozen + scales)

    def step(self, documents: Sequence[Document], rate: float) -> Score:
        loss, supervised = self._loss(documents, learn=True)
        self._scaler.unscale_(self._optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.trained, self.job.clip or math.inf)
        self._optimizer.param_groups[0]["lr"] = rate
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self.steps += 1
        mean, size = torch.stack([loss, norm]).tolist()
        if not math.isfinite(mean if self._scaler.is_enabled() else mean + size):
            raise RunError(f"Step {self.steps} has loss {mean:.4g} and gradient norm {size:.4g}.")
        return Score(mean, math.nan, sum(map(len, documents)), supervised, size if math.isfinite(size) else None)

    def evaluate(self, documents: Sequence[Document]) -> Score:
        self.model.eval()
        with torch.no_grad():
            loss, supervised = self._loss(documents, learn=False)
        self.model.train()
        return Score(loss.item(), math.nan, sum(map(len, documents)), supervised)

    def _loss(self, documents: Sequence[Document], learn: bool) -> tuple[Tensor, int]:
        device, mixed = self.card.device, len(set(map(len, documents))) > 1
        supervised = sum(int(document.learned[1:].sum()) for document in documents)
        count, total = torch.tensor(supervised, device=device), torch.zeros((), device=device)
        # By default Liger's loss saves memory in slices too thin to fill the card.
        options = {"chunk_mem_const": 16} if self.engine == "liger" and self.plan.recompute == "none" else {}
        with _attention(mixed):
            for batch in self._batches(documents, mixed):
                with torch.autocast(device.type, DTYPES[self.job.dtype], enabled=self.job.dtype != "fp32"):
                    loss = self.model(**batch, num_items_in_batch=count, use_cache=False, **options).loss
                if learn:
                    self._scaler.scale(loss).backward()
                total += loss.detach()
        return total, supervised

    def _batches(self, documents: Sequence[Document], mixed: bool) -> list[dict[str, Any]]:
        capacity, device = (self.plan.micro_batch or 1) * self.job.seq_len, self.card.device

        def sent(batch: batches.Batch) -> dict[str, Any]:
            return {name: torch.from_numpy(array).to(device) for name, array in batch.items()}

        if not mixed or self.tuning.packing == "padded":
            return [sent(batch) for batch in batches.padded(documents, capacity)]
        result = []
        for batch, lengths in batches.packed(documents, capacity):
            result.append(sent(batch))
            if self.engine == "unsloth":
                result[-1]["packed_seq_lengths"] = torch.tensor(lengths, dtype=torch.int32)
            elif self._varlen:
                ends = torch.tensor([0, *lengths]).cumsum(0).to(device, torch.int32)
                result[-1] |= {"cu_seq_lens_q": ends, "max_length_q": self.job.seq_len}
        return result

    def _unsloth(self, name: str, targets: list[str]) -> Any:
        from unsloth import FastLanguageModel

        job, recompute = self.job, "unsloth" if self.plan.recompute == "all" else False
        model, _ = FastLanguageModel.from_pretrained(
            name,
            max_seq_length=job.seq_len,
            dtype=DTYPES[job.dtype],
            load_in_4bit=job.weights == "nf4",
            use_gradient_checkpointing=recompute,
            use_exact_model_name=True,
        )
        model = FastLanguageModel.get_peft_model(
            model,
            r=job.rank,
            target_modules=targets,
            lora_alpha=job.lora_alpha,
            lora_dropout=job.dropout,
            use_gradient_checkpointing=recompute,
        )
        FastLanguageModel.for_training(model, use_gradient_checkpointing=recompute)
        return model.train()

    def _transformers(self, name: str, targets: list[str]) -> Any:
        import peft
        import transformers

        job, dtype, compiled = self.job, DTYPES[self.job.dtype], self.tuning.compile
        options: dict[str, Any] = {"dtype": dtype, "device_map": {"": self.card.device}, "attn_implementation": "sdpa"}
        if self._varlen:
            transformers.AttentionInterface.register("varlen", _varlen_attention)
            options["attn_implementation"] = "varlen"
        if job.weights == "nf4":
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=dtype,
            )
        if self.engine == "liger":
            family = transformers.AutoConfig.from_pretrained(name).model_type
            patch = getattr(import_module("liger_kernel.transformers"), f"apply_liger_kernel_to_{family}")
            # The compiler fuses these three with their neighbours, which it cannot do with Liger's kernels.
            patch(rope=not compiled, rms_norm=not compiled, swiglu=not compiled)
        base = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
        if self.plan.recompute == "all":
            base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        config = peft.LoraConfig(
            r=job.rank, lora_alpha=job.lora_alpha, lora_dropout=job.dropout, target_modules=targets
        )
        model = peft.get_peft_model(base, config)
        for module in model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.cast_input_dtype_enabled = False  # PEFT would copy each input to fp32, for autocast to copy back
        if compiled:
            # One layer's code serves all, where the whole model would take minutes to compile.
            dynamic = job.data != ()
            base.enable_input_require_grads()  # else the first layer is compiled apart
            for layer in base.model.layers:
                layer.forward = torch.compile(layer.forward, dynamic=dynamic)
            base.loss_function = torch.compile(base.loss_function, dynamic=dynamic)
        return model.train()


@contextmanager
def _attention(mixed: bool) -> Iterator[None]:
    """cuDNN's attention is the fastest on Hopper, but it stops to plan each new shape."""
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    if not mixed and torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0):
        backends.insert(0, SDPBackend.CUDNN_ATTENTION)
    with sdpa_kernel(backends, set_priority=True):
        yield


def _varlen_attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any) -> tuple[Tensor, None]:
    from torch.nn.attention.varlen import varlen_attn
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if (ends := options.get("cu_seq_lens_q")) is None:
        return sdpa_attention_forward(module, q, k, v, mask, **options)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    q, k, v = (x[0].transpose(0, 1).contiguous() for x in (q, k, v))
    most = options["max_length_q"]
    out: Any = varlen_attn(q, k, v, ends, ends, most, most, scale=options["scaling"], window_size=(-1, 0))
    return out[None], None
