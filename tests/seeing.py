"""Tiny models that take images, rows for them, and what transformers alone makes of both."""

import json
from functools import cache

import numpy as np
import peft
import tiny
import torch
import transformers
from PIL import Image

from strop.corpus.batches import take
from strop.corpus.prepare import prepare

TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# As LLaVA's, it writes only content that is a list of parts.
PARTS_TEMPLATE = TEMPLATE.replace("{{ message.content }}", "")
_TOWER = {"hidden_size": 16, "intermediate_size": 32, "patch_size": 2, "initializer_range": 0.2}
_VIT = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8}
_QWEN = {
    "tokens": {"image_token": "<|image_pad|>", "vision_start_token": "<|see|>", "vision_end_token": "<|seen|>"},
    "marker": "<|see|><|image_pad|><|seen|>",
    "pixels": ("Qwen2VL", {"patch_size": 2, "size": {"shortest_edge": 32, "longest_edge": 640}}),
    "vision": _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16},
}
_MROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
_GEMMA = {
    "family": "gemma4",
    "tokens": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    "marker": "<|image|>",
    "pixels": ("Gemma4", {"patch_size": 2, "max_soft_tokens": 70, "pooling_kernel_size": 2}),
    "vision": _VIT
    | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 160, "pooling_kernel_size": 2}
    | {"use_clipped_linears": True},
}
_SQUARE = {"height": 8, "width": 8}
NATIVE = {
    "qwen3_5": _QWEN | {"text": tiny.QWEN35 | {"rope_parameters": _MROPE | {"partial_rotary_factor": 0.5}}},
    "gemma4": _GEMMA | {"text": tiny.GEMMA_SMALL},
    "gemma4-two-way": _GEMMA | {"text": tiny.GEMMA_LARGE | {"use_bidirectional_attention": "vision"}},
    "idefics3": {
        "tokens": {"image_token": "<image>", "fake_token": "<fake_token_around_image>", "whole": "<global-img>"},
        "marker": "<image>",
        "pixels": ("Idefics3", {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}}),
        "processor": {"image_seq_len": 4},
        "vision": _VIT,
        "text": {"model_type": "llama"},
        "whole": {"scale_factor": 2},
    },
}
OTHERS = {
    "llava": {
        "tokens": {"image_token": "<image>"},
        "marker": "<image>\n",
        "template": PARTS_TEMPLATE,
        "pixels": ("CLIP", {"size": {"shortest_edge": 8}, "crop_size": _SQUARE}),
        "processor": {"patch_size": 2, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
        "vision": _VIT | {"model_type": "clip_vision_model"},
        "text": {"model_type": "llama"},
        "whole": {"vision_feature_layer": -1},
    },
    "gemma3": {
        "tokens": {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"},
        "marker": "<boi>",
        "pixels": ("Gemma3", {"size": _SQUARE}),
        "processor": {"image_seq_length": 4},
        "vision": _VIT | {"vision_use_head": False},
        "text": {"sliding_window": 9, "sliding_window_pattern": 2},
        "whole": {"mm_tokens_per_image": 4},
    },
    "qwen3_vl": _QWEN
    | {"text": {"rope_parameters": _MROPE}, "vision": _QWEN["vision"] | {"deepstack_visual_indexes": [0]}},
}
MODELS = NATIVE | OTHERS


def processor(name, **pixels):
    return _processor(name, json.dumps(pixels))


@cache
def _processor(name, pixels):
    """transformers' own, with no part for video or sound."""
    spec = MODELS[name]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny.tokenizer().backend_tokenizer,
        eos_token="<|end|>",
        pad_token="<|end|>",
        extra_special_tokens=spec["tokens"],
        chat_template=spec.get("template", TEMPLATE).replace("MARKER", spec["marker"]),
    )
    kind, settings = spec["pixels"]
    whole = transformers.PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[spec.get("family", name)]]
    parts = dict.fromkeys(whole.get_attributes()) | {"tokenizer": tokenizer}
    parts["image_processor"] = getattr(transformers, f"{kind}ImageProcessorPil")(**settings | json.loads(pixels))
    partial = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    return partial(**parts, **spec.get("processor", {}))


def checkpoint(folder, name, dtype=torch.float32, **changes):
    spec, own = MODELS[name], processor(name)
    ids = {f"{key}_id": own.tokenizer.convert_tokens_to_ids(token) for key, token in spec["tokens"].items()}
    text = tiny.SHAPE | {"pad_token_id": 0} | spec["text"] | changes
    vision = spec["vision"] | ({"out_hidden_size": text["hidden_size"]} if "out_hidden_size" in spec["vision"] else {})
    settings = {"text_config": text, "vision_config": vision, **ids, **spec.get("whole", {})}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(spec.get("family", name), **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    tiny.roughen(model, name)
    for key, matrix in model.named_parameters():
        if key.endswith("mm_input_projection_weight"):  # which starts at zero, and would hide the images
            matrix.data.normal_(0, 0.2)
    for key, bound in model.named_buffers():
        if key.endswith(("put_min", "put_max")):  # of Gemma 4's clamps
            bound.fill_(-1.5 if key.endswith("min") else 2)
    model.to(dtype).save_pretrained(folder)
    own.tokenizer.save_pretrained(folder)
    pixels, extra = own.image_processor.to_dict(), spec.get("processor", {})
    if name.startswith("gemma4"):
        extra = extra | {"image_processor": pixels}
    else:
        (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    (folder / "processor_config.json").write_text(json.dumps(extra))
    return folder


def picture(seed, width=12, height=12):
    """Noise, on a colour of its own."""
    rng = np.random.default_rng(seed)
    return Image.fromarray((rng.integers(128, size=(height, width, 3)) + 127 * (seed >> np.arange(3) & 1)).astype("u1"))


def user(*parts):
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return {"role": "user", "content": content}


def answer(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


# With images of several sizes; the same one twice, and another in its place; two in a row, in two turns; and none.
CHATS = [
    [user(picture(0, 20, 12), "What is it?"), answer("Noise.")],
    [user(picture(0, 20, 12), "What is in it?"), answer("Dots.")],
    [user(picture(1, 20, 12), "What is it?"), answer("Noise.")],
    [user("Say hi."), answer("Hi!")],
    [user("See ", picture(2, 8, 24), "."), answer("Yes."), user(picture(3, 16, 16)), answer("Seen too.")],
]
ROWS = [{"messages": each} for each in CHATS]


def examples(job):
    data = prepare(job).train
    return take(data, range(len(data)))


def inputs(name, messages, prompt=False, **pixels):
    own = processor(name, **pixels)
    text = own.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
    images = [part["image"] for each in messages for part in each["content"] if part["type"] == "image"]
    text = text if prompt else text.removesuffix("\n")
    return own(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")


def whole_model(folder, dtype=torch.float32):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def peft_model(trainer, dtype=torch.float32):
    job, trained = trainer.job, trainer.model.parameters
    options = {"r": job.rank, "lora_alpha": job.lora_alpha, "use_dora": job.method == "dora"}
    config = peft.LoraConfig(target_modules=list(trained.by_projection), **options)
    model = peft.get_peft_model(whole_model(job.model, dtype), config)
    loaded = peft.set_peft_model_state_dict(model, {key: x.clone() for key, x in trained.named().items()})
    assert not loaded.unexpected_keys
    return model


def logprob(name, model, messages):
    """Of all the answers, and how many tokens those have."""
    given, total, count = inputs(name, messages).to(model.device), 0, 0
    ids = given["input_ids"][0]
    with torch.autocast(model.device.type, model.dtype, enabled=model.dtype != torch.float32):
        logprobs = model(**given).logits[0, :-1].float().log_softmax(1).gather(1, ids[1:, None])[:, 0]
    for position in range(1, len(messages), 2):
        start = inputs(name, messages[:position], prompt=True)["input_ids"].shape[1]
        stop = inputs(name, messages[: position + 1])["input_ids"].shape[1]
        total, count = total + logprobs[start - 1 : stop - 1].sum(), count + stop - start
    return total, count


def backward(name, model, chats=CHATS):
    """The mean loss, with each conversation run alone, and its gradients under PEFT's keys."""
    model.zero_grad()
    sums, counts = zip(*(logprob(name, model, each) for each in chats), strict=True)
    (loss := -sum(sums) / sum(counts)).backward()
    return loss.item(), gradients_of(model)


def gradients_of(model):
    named = ((key.replace(".default", ""), x.grad) for key, x in model.named_parameters() if x.grad is not None)
    return {key.replace("magnitude_vector.weight", "magnitude_vector"): grad for key, grad in named}


def greedy(name, model, messages, max_tokens=8, **pixels):
    given = inputs(name, messages, prompt=True, **pixels).to(model.device)
    whole = model.generate(**given, do_sample=False, max_new_tokens=max_tokens, eos_token_id=257, pad_token_id=0)
    return whole[0, given["input_ids"].shape[1] :].tolist()


def text_of(name, tokens):
    return processor(name).tokenizer.decode(tokens[: -1 if tokens[-1] == 257 else None]).rstrip("\ufffd")
