"""A model as each peer loads it. Unless the data has images, they load a native family's text model alone."""

import inspect
import logging
import os
import re
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from strop.benchmark import peer_mixers
from strop.benchmark.arms import Arm
from strop.corpus.tokenizer import saved_tokenizer
from strop.job import Job, UserError
from strop.models.architecture import Architecture, DeltaConfig, module_names
from strop.models.checkpoint import Checkpoint, in_a_tower
from strop.models.peft.targets import adapted, of_experts, short_names, targeted
from strop.models.vision import in_vision
from strop.runtime.hardware import DTYPES, Hardware

log = logging.getLogger("strop")
_LIBRARIES = {"hf": ["peft"], "liger": ["peft", "liger_kernel.transformers"], "unsloth": ["unsloth"]}
_FORMATS = {"nf4": ["bitsandbytes"], "fp8": ["torchao.float8"]}


@dataclass(frozen=True)
class Loaded:
    model: Any
    packs: bool  # whether sequences can share a row without attending to each other


def import_peer(arm: Arm, checkpoint: Checkpoint) -> None:
    """Import all that the peer will need. Unsloth must come before transformers, and patches the whole process."""
    if arm.engine != "hf" and not torch.cuda.is_available():
        raise UserError(f"{arm.engine} needs a CUDA GPU.")
    if arm.plan.recompute not in (None, 0, "none", "all"):
        raise UserError(f"{arm.engine} recomputes all layers or none. Use --recompute all or none.")
    if arm.engine == "unsloth" and arm.tuning.master == "fp32":
        raise UserError("master=fp32 is for hf and liger. Leave it out for unsloth.")
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    os.environ["UNSLOTH_BLOCK_COMPILE"] = str(int(bool(arm.tuning.compile)))
    os.environ["UNSLOTH_SDPA_PACKED_SEGMENTS"] = str(int(arm.tuning.packing != "masked"))
    libraries = _LIBRARIES[arm.engine] + _FORMATS.get(arm.job.weights, [])
    if arm.tuning.compile:
        libraries.append("torch._inductor.compile_fx")
    for library in libraries:
        try:
            import_module(library)
        except ModuleNotFoundError as error:
            raise UserError(f"{arm.engine} needs {error.name}. Install strop[peers], or unsloth.") from None
    _modeling(checkpoint.config["model_type"])


def trl_classes(package: str, name: str, job: Job) -> tuple[Any, Any]:
    """A trainer and its config. A new trainer would report to the Hub, which this turns off."""
    if name != "CPO" and not (torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET") == "1"):
        raise UserError(f"TRL's {job.objective} needs a CUDA GPU. For a tiny model, TRITON_INTERPRET=1 will do.")
    import_module("huggingface_hub.constants").HF_HUB_DISABLE_TELEMETRY = True  # type: ignore[attr-defined]
    try:
        module = import_module(package)
    except ModuleNotFoundError as error:
        raise UserError(f"The peers need {error.name} for {job.objective}. Install strop[peers].") from None
    return getattr(module, f"{name}Trainer"), getattr(module, f"{name}Config")


def trl_tokenizer(job: Job) -> Any:
    tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(saved_tokenizer(job) / "tokenizer")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def _modeling(family: str) -> Any:
    """transformers' module for a model type, which may have another name: gemma4 for gemma4_text."""
    from transformers import MODEL_MAPPING, AutoConfig

    return import_module(MODEL_MAPPING[type(AutoConfig.for_model(family))].__module__)


def own_name(name: str, arch: Architecture) -> str:
    """strop's name for a module of a peer's model."""
    return (
        name
        if arch.lacking or name.startswith(arch.prefix) or in_vision(name)
        else name.replace("model.", arch.prefix, 1)
    )


def _targets(job: Job, arch: Architecture, with_tower: bool) -> dict[str, list[str]]:
    """As PEFT's options."""
    names = adapted(job, arch)
    if arch.lacking or not names:  # a tower may have projections of the same short names; full training has none
        return {"target_modules": names}
    if not with_tower:
        whole_kinds = targeted(short_names(names), arch.all_linears()) == names
        whole_kinds &= not (arch.experts and arch.experts.shared)
        names = short_names(names) if whole_kinds else [name.replace(arch.prefix, "model.", 1) for name in names]
    experts = list(filter(of_experts, names))
    return {"target_modules": [x for x in names if x not in experts]} | (
        {"target_parameters": experts} if experts else {}
    )


def _delta_rule(arch: Architecture) -> DeltaConfig | None:
    return next((block.mixer for block in arch.blocks if isinstance(block.mixer, DeltaConfig)), None)


def with_unsloth(arm: Arm, checkpoint: Checkpoint, arch: Architecture, hardware: Hardware, with_tower: bool) -> Loaded:
    from unsloth import FastLanguageModel, FastModel
    from unsloth.utils.hf_packed_attention import enable_hf_packed_attention
    from unsloth.utils.packing import patch_hybrid_linear_attention_varlen

    job, recompute = arm.job, "unsloth" if arm.plan.recompute == "all" else False
    model, _ = (
        FastModel if with_tower else FastLanguageModel
    ).from_pretrained(  # which hands Gemma 4 and Qwen3.5 on to FastModel
        checkpoint.name,
        revision=checkpoint.revision,
        max_seq_length=job.seq_len,
        dtype=DTYPES[job.dtype],
        load_in_4bit=job.weights == "nf4",
        load_in_fp8=job.weights == "fp8",
        full_finetuning=job.method == "full",
        use_gradient_checkpointing=recompute,
        use_exact_model_name=True,
        text_only=arch.prefix != "model." and not (arch.lacking or with_tower),
    )
    # Through FastLanguageModel, FastModel would drop each target outside attention and the MLP.
    api = FastModel if with_tower or os.environ.get("UNSLOTH_USE_NEW_MODEL") == "1" else FastLanguageModel
    model = api.get_peft_model(
        model,
        r=job.rank,
        **_targets(job, arch, with_tower),
        lora_alpha=job.lora_alpha,
        lora_dropout=job.dropout,
        use_dora=job.method == "dora",
        use_gradient_checkpointing=recompute,
    )
    api.for_training(model, use_gradient_checkpointing=recompute)
    if job.data == () or arm.tuning.packing == "padded" or with_tower:
        return Loaded(model, packs=False)
    # Its trainer does these two when it packs.
    if arm.tuning.packing == "packed":
        enable_hf_packed_attention()
    return Loaded(model, packs=not _delta_rule(arch) or patch_hybrid_linear_attention_varlen(model))


def with_transformers(
    arm: Arm, checkpoint: Checkpoint, arch: Architecture, hardware: Hardware, with_tower: bool
) -> Loaded:
    import transformers

    job, dtype = arm.job, DTYPES[arm.job.dtype]
    config = transformers.AutoConfig.from_pretrained(checkpoint.name, revision=checkpoint.revision)
    options: dict[str, Any] = {"device_map": {"": hardware.device}, "attn_implementation": "sdpa"}
    if any(each.sinks for each in arch.attentions):
        del options["attn_implementation"]  # which has none
    wide = arm.tuning.master == "fp32" or job.dtype == "fp16"  # whose gradients are unscaled in fp32
    options["dtype"] = torch.float32 if job.method == "full" and wide else dtype
    if arch.prefix != "model." and not (arch.lacking or with_tower):
        config = config.text_config
        config.tie_word_embeddings = arch.tied
        options["key_mapping"] = {f"^{re.escape(arch.prefix)}": "model."}
    varlen = not hardware.capability or (hardware.modern and job.dtype != "fp32")  # on a CPU, by plain matmuls
    varlen &= not (with_tower and arch.two_way_images)
    if varlen and not (arch.lacking or any(x.sinks for x in arch.attentions)) and arm.tuning.packing != "masked":
        transformers.AttentionInterface.register("varlen", peer_mixers.attention)
        options["attn_implementation"] = {"text_config": "varlen"} if with_tower else "varlen"
    if job.weights == "nf4":
        of_vision = module_names(arch.vision.sizes.linears) if with_tower and arch.vision else []
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=["lm_head", "per_layer_model_projection", *of_vision],  # strop quantises the blocks
        )
    if arch.experts and job.weights == "nf4":
        log.warning("bitsandbytes leaves the experts in 16 bits, so this peer's model is not quite strop's.")
    if arch.experts and arch.experts.mxfp4:  # transformers' MXFP4 kernels have no backward pass
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    delta = _delta_rule(arch)
    fla = bool(hardware.capability and find_spec("fla"))
    if delta and fla:
        peer_mixers.use_fla(_modeling(config.model_type), delta.head_dim)
    if arm.engine == "liger":
        _patch_with_liger(config.model_type, bool(arm.tuning.compile))
    builder = transformers.AutoModelForImageTextToText if with_tower else transformers.AutoModelForCausalLM
    model = base = builder.from_pretrained(checkpoint.name, revision=checkpoint.revision, config=config, **options)

    if arm.plan.recompute == "all":
        base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    if job.weights == "nf4":
        _keep_nf4_layout(base)
    if job.weights == "fp8":
        _multiply_in_fp8(base, hardware)
    for name, parameter in base.named_parameters():
        if in_a_tower(name):  # which strop's full training leaves be
            parameter.requires_grad_(False)
    if job.method != "full":
        model = _adapted(base, job, arch, with_tower)
    if arm.tuning.compile:
        _compile(base, dynamic=job.data != ())
    return Loaded(model, packs=(fla or not delta) and not with_tower)


def _patch_with_liger(family: str, compiled: bool) -> None:
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    if family not in MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise UserError(f"Liger has no kernels for {family}. Use --engine hf.")
    patch = MODEL_TYPE_TO_APPLY_LIGER_FN[family]
    # The compiler fuses these with their neighbours, which it cannot do with Liger's kernels.
    fused = {"rope", "rms_norm", "swiglu", "geglu"} & inspect.signature(patch).parameters.keys()
    patch(**dict.fromkeys(fused if compiled else (), False))


def _keep_nf4_layout(base: Any) -> None:
    """Keep bitsandbytes off its inference kernel for CPUs with AVX512-BF16.

    The first evaluation would repack the weights for it, for good, and it computes in bf16 whatever the job's dtype.
    """
    for module in base.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def _multiply_in_fp8(base: Any, hardware: Hardware) -> None:
    """torchao's fastest recipe, a scale for each tensor. The weights stay in 16 bits, and are cast for each matmul."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    convert_to_float8_training(
        base.get_decoder().layers,
        config=Float8LinearConfig(pad_inner_dim=True, emulate=not hardware.capability),
        module_filter_fn=lambda linear, name: not any(size % 16 for size in linear.weight.shape),
    )


def _adapted(base: Any, job: Job, arch: Architecture, with_tower: bool) -> Any:
    import peft

    if job.dropout and _targets(job, arch, with_tower).get("target_parameters"):
        raise UserError("PEFT has no dropout for experts. Leave out --dropout, or use --targets attn.")
    config = peft.LoraConfig(
        r=job.rank,
        lora_alpha=job.lora_alpha,
        lora_dropout=job.dropout,
        use_dora=job.method == "dora",
        **_targets(job, arch, with_tower),
    )
    model = peft.get_peft_model(base, config)
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.cast_input_dtype_enabled = False  # PEFT would copy each input to fp32, for autocast to copy back
    return model


def _compile(base: Any, dynamic: bool) -> None:
    """One layer's code serves all of its kind, where the whole model would take minutes to compile."""

    def prepare(layer: Any, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        stream, *rest = (x.contiguous() if isinstance(x, Tensor) else x for x in inputs)
        if not stream.requires_grad:  # else the first layer is a kind of its own
            stream = stream.detach().requires_grad_()
        # Rows and tokens alone vary. To leave every size open takes several times as long to compile.
        for x in tree_leaves((stream, rest, options)) if dynamic else ():
            if isinstance(x, Tensor):
                torch._dynamo.maybe_mark_dynamic(x, [0, 1][: x.ndim])
        return (stream, *rest), options

    torch._dynamo.config.recompile_limit = 64  # past it a kind of layer would run uncompiled, and Gemma 4 has six
    for layer in base.get_decoder().layers:
        layer.register_forward_pre_hook(prepare, with_kwargs=True)
        layer.forward = torch.compile(layer.forward)
    for name, module in base.named_modules():
        if in_vision(name) and re.search(r"(layers|blocks)\.\d+$", name):
            module.forward = torch.compile(module.forward)
    base.loss_function = torch.compile(base.loss_function, dynamic=dynamic)
