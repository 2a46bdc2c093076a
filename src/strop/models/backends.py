"""Which backend runs a checkpoint."""

from collections.abc import Collection
from dataclasses import replace
from importlib import import_module

from strop.job import Job, UserError
from strop.models.backend import Backend
from strop.models.bitlm.architecture import bitlm
from strop.models.bitlm.backend import BitBackend
from strop.models.checkpoint import Checkpoint
from strop.models.families.llama import Unsupported
from strop.models.families.registry import SMOLVLM, native_architecture
from strop.models.families.validation import BadConfig
from strop.models.native.backend import NativeBackend
from strop.models.peft.reading import adopted
from strop.models.peft.targets import adapted
from strop.models.vision import Vision


def backend_of(checkpoint: Checkpoint) -> Backend:
    """strop's own decoder, unless it lacks a feature of the model. Reads no weights."""
    name, config = checkpoint.name, checkpoint.config
    quantisation = config.get("quantization_config") or {}
    method = quantisation.get("quant_method", "bitsandbytes") if isinstance(quantisation, dict) else "bitsandbytes"
    unreadable = UserError(
        f"{name} is quantised by {method}, which strop cannot read. Give the model it was made from."
    )
    if method != "bitsandbytes" and (method, config.get("model_type")) != ("mxfp4", "gpt_oss"):
        raise unreadable
    try:
        if config.get("model_type") == "bitlm":
            _refuse_changes(checkpoint)
            return BitBackend(checkpoint, bitlm(config))
        model = native_architecture(config)
        if model.experts and method == "bitsandbytes" and (quantisation or checkpoint.experts_untouched):
            raise Unsupported(
                "experts beside bitsandbytes' weights" if quantisation else "this older run's form of experts"
            )
        if checkpoint.older_run and config["model_type"] in SMOLVLM:
            raise Unsupported("this older run's order of parameters")
        model = replace(model, vision=Vision.of(checkpoint))
        if changes := checkpoint.embedding_changes:
            model = changes.architecture(model)
        return NativeBackend(checkpoint, model)
    except Unsupported as feature:  # transformers takes seconds to import
        if method == "mxfp4":
            raise unreadable from None
        _refuse_changes(checkpoint)
        return import_module("strop.models.hf.backend").TransformersBackend(checkpoint, str(feature))
    except BadConfig as error:
        raise UserError(f"{name}: config.json {error}. Use the config that was saved with the model.") from None


def _refuse_changes(checkpoint: Checkpoint) -> None:
    if checkpoint.embedding_changes:
        cure = "Leave --add-tokens out." if checkpoint.new_tokens else "Merge the adapter into its model with PEFT."
        raise UserError(f"{checkpoint.name} is not on strop's own decoder, which alone takes new embeddings. {cure}")


def suited(job: Job, backend: Backend, asked: Collection[str] = ()) -> Job:
    """The job, checked against the model, with the rank, alpha and targets of any adapter that it goes on from."""
    base = backend.checkpoint
    if job.objective != "sft":
        backend.require("prompts")
    if job.method != "full":
        backend.require("lora")
        if backend.adapter:
            job = adopted(job, backend.adapter, backend.architecture, asked)
        adapted(job, backend.architecture)
    elif base.adapter:
        raise UserError(
            f"{job.model} is an adapter, and --method full trains a whole model. "
            "Give its base model, or what `strop export --to merged` makes of it."
        )
    elif base.config.get("quantization_config"):
        raise UserError(f"{base.name} is quantised, so --method full cannot train it. Give the model it was made from.")
    elif job.weights == "fp8":
        backend.require("full fp8")
    return job
