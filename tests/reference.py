"""transformers with PEFT: what strop's losses and gradients are held to."""

import numpy as np
import peft
import pytest
import tiny
import torch
from packaging.version import Version

from strop.corpus.example import TokenSequence
from strop.models.checkpoint import find
from strop.models.peft.targets import row_keys
from strop.training.trainer import Trainer


def skip_if_peft_misreads(family):
    with_dense_mlps = "deepseek_v3", "hunyuan_v1_moe", "longcat_flash", "qwen3_moe"
    if family in with_dense_mlps and Version(peft.__version__) < Version("0.22"):
        pytest.skip("PEFT before 0.22 takes the targets in a dense or shared MLP for the experts'")


def sequences(lengths, vocabulary=256, seed=0):
    """Random tokens, of which a random part is supervised, and always the last."""
    rng = np.random.default_rng(seed)
    return [
        TokenSequence(rng.integers(vocabulary, size=n), np.r_[False, rng.random(n - 2) < 0.7, True].astype(bool))
        for n in lengths
    ]


def trainer(job, plan):
    """A trainer whose B matrices are not zero, so that every gradient has something to get wrong."""
    result = Trainer(job, plan, find(job.model))
    generator = torch.Generator().manual_seed(1)
    for key, view in result.model.parameters.named().items():
        if "lora_B" in key:
            view.copy_(0.02 * torch.randn(view.shape, generator=generator))
        if "magnitude" in key:
            view.mul_((1 + 0.1 * torch.randn(view.shape, generator=generator)).to(view.device))
    return result


def peft_model(trainer, dtype=torch.float32):
    """The same weights and adapter values."""
    job = trainer.job
    base = tiny.model_class(find(job.model).config["model_type"]).from_pretrained(job.model, dtype=dtype)
    names, model = list(trainer.model.parameters.by_projection), trainer.backend.architecture
    if tokens := {part: list(model.token_rows) for part in row_keys(model)}:
        base.resize_token_embeddings(model.vocab_size, mean_resizing=False)
    experts = [name for name in names if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]
    modules = [name for name in names if name not in experts]
    config = peft.LoraConfig(
        r=job.rank,
        lora_alpha=job.lora_alpha,
        target_modules=modules,
        target_parameters=experts or None,
        use_dora=job.method == "dora",
        trainable_token_indices=tokens or None,
    )
    model = peft.get_peft_model(base.to(trainer.hardware.device), config)
    loaded = peft.set_peft_model_state_dict(
        model, {key: x.clone() for key, x in trainer.model.parameters.named().items()}
    )
    assert not loaded.unexpected_keys
    return model


def whole_model(folder, dtype=torch.float32):
    """With every tensor of the checkpoint in its place."""
    builder = tiny.model_class(find(str(folder)).config["model_type"])
    model, report = builder.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values())
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def backward(model, sequences):
    """The mean loss over the sequences, each run alone, and its gradients under PEFT's keys."""
    model.zero_grad()
    supervised, total = sum(int(sequence.loss_mask.sum()) for sequence in sequences), 0.0
    for sequence in sequences:
        ids = torch.tensor(sequence.ids, dtype=torch.int64, device=model.device)[None]
        labels = ids.masked_fill(~torch.tensor(sequence.loss_mask, device=model.device), -100)
        with torch.autocast(model.device.type, model.dtype, enabled=model.dtype != torch.float32):
            loss = model(ids, labels=labels).loss * int(sequence.loss_mask.sum()) / supervised
        loss.backward()
        total += loss.item()
    return total, {_peft_key(name): x.grad for name, x in model.named_parameters() if x.grad is not None}


def _peft_key(name):
    return name.replace(".default", "").replace("magnitude_vector.weight", "magnitude_vector")


def error(values, truth):
    """The relative error of a tensor, or of a dict of them taken together.

    A NaN or an infinity on either side fails here, since Python's max() and min() drop a NaN that is not first, and an
    infinite error would make any bound that is derived from it hold.
    """
    if isinstance(truth, dict):
        assert values.keys() == truth.keys()
        values, truth = (torch.cat([x[key].flatten() for key in truth]) for x in (values, truth))
    distance, size = _distance_and_size(values, truth, "the tensor")
    return distance / size if distance else 0.0


def assert_close(values, truth, within, floor=0.0):
    """Each tensor of a dict or list is finite, and its relative error is at most `within`.

    `floor` is an absolute error that is allowed on top, for a tensor that is zero but for rounding.
    """
    if not isinstance(truth, dict):
        values, truth = dict(enumerate(values)), dict(enumerate(truth))
    assert truth and values.keys() == truth.keys()
    for key in truth:
        distance, size = _distance_and_size(values[key], truth[key], key)
        assert distance <= within * size + floor, f"{key} is off by {distance:.3g}, in a norm of {size:.3g}"


def _distance_and_size(values, truth, name):
    assert values.shape == truth.shape, f"{name} has shape {values.shape}, and its reference {truth.shape}"
    assert values.isfinite().all(), f"{name} is not finite"
    assert truth.isfinite().all(), f"the reference of {name} is not finite"
    return (values.double() - truth.double()).norm().item(), truth.double().norm().item()
