"""A checkpoint of seeded random weights, for a model of which there is only the config."""

import json
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from strop.corpus.cache import cached
from strop.corpus.tokenizer import saved_tokenizer
from strop.job import Job
from strop.job.source import read_json
from strop.models.checkpoint import INDEX, Checkpoint
from strop.models.families import architecture

_NOTE = "random_weights.json"
_SHARD_VALUES = 2**28


def outline(job: Job) -> Checkpoint:
    """The folder for the config file `job.model`, with a tokenizer and room in the vocabulary for it. See `fill`."""
    config = read_json(Path(job.model).expanduser())
    vocabulary = architecture(config, job.model).vocabulary
    config = {"architectures": [f"{config['model_type'].capitalize()}ForCausalLM"]} | config
    text, saved = config.get("text_config", config), saved_tokenizer(job) if job.tokenizer else None
    if saved:
        ids = Tokenizer.from_file(str(saved / "tokenizer/tokenizer.json")).get_vocab().values()
        text["vocab_size"] = max(vocabulary, max(ids) + 1)

    def make(folder: Path) -> None:
        if saved:
            shutil.copytree(saved / "tokenizer", folder, dirs_exist_ok=True)
        else:
            _byte_tokenizer(folder)
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        (folder / _NOTE).write_text(json.dumps({"format": 1, "vocabulary_widened": text["vocab_size"] > vocabulary}))

    return Checkpoint(str(cached("random", [config, vocabulary, saved and saved.name], make)), config)


def described(checkpoint: Checkpoint) -> dict[str, Any]:
    """What a record says of any checkpoint's weights."""
    random = (note := Path(checkpoint.name, _NOTE)).exists()
    widened = random and read_json(note)["vocabulary_widened"]
    vocabulary = architecture(checkpoint.config, checkpoint.name).vocabulary
    return {"random_weights": random, "vocabulary": vocabulary, "vocabulary_widened": widened}


def fill(checkpoint: Checkpoint, device: torch.device) -> None:
    """Write the weights, unless they are there. The caller holds the card's lock, so no other does meanwhile."""
    folder = Path(checkpoint.name)
    if (folder / INDEX).exists():
        return
    shapes = architecture(checkpoint.config, checkpoint.name).shapes()
    files, values = {}, 0
    for key, shape in shapes.items():
        files[key] = f"model-{values // _SHARD_VALUES:05}.safetensors"
        values += prod(shape)

    def tensor(key: str) -> torch.Tensor:
        if key.endswith(("norm.weight", "layer_scalar")):
            return torch.ones(shapes[key], dtype=torch.bfloat16)
        generator = torch.Generator(device).manual_seed(zlib.crc32(key.encode()))
        empty = torch.empty(shapes[key], dtype=torch.bfloat16, device=device)
        return empty.normal_(0, checkpoint.config.get("initializer_range", 0.02), generator=generator).cpu()

    def write(file: str) -> None:
        # Tensor by tensor: safetensors' own writer wants a whole shard in memory, and may hold the interpreter's lock.
        keys, end = [key for key in shapes if files[key] == file], 0
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        for key in keys:
            span = end, (end := end + 2 * prod(shapes[key]))
            header[key] = {"dtype": "BF16", "shape": shapes[key], "data_offsets": span}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(folder / file, "wb") as out:
            out.write(len(text).to_bytes(8, "little") + text)
            for key in keys:
                out.write(tensor(key).view(torch.uint8).numpy().data)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, dict.fromkeys(files.values())))
    draft = folder / "index.unfinished"
    draft.write_text(json.dumps({"metadata": {"total_size": 2 * values}, "weight_map": files}))
    draft.rename(folder / INDEX)


def _byte_tokenizer(folder: Path) -> None:
    """Unsloth loads no model without a tokenizer."""
    special = {"eos_token": "<|endoftext|>", "pad_token": "<|pad|>"}
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"} | special))
