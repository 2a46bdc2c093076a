"""Training a byte-level BPE tokenizer, in the form of GPT-2's, which every consumer of models knows."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END = "<|endoftext|>"
# The trainer holds every distinct word that it sees, so it sees this many characters for each token that it must find.
CHARACTERS_A_TOKEN = 2048
_LONG_RUN = re.compile(r"(\S{256}|\s{256})")


def train(texts: Iterable[str], size: int, folder: Path) -> None:
    """Save a tokenizer of `size` tokens, or as many as the texts give, as transformers would."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=[END], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_parts(texts), trainer)
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "clean_up_tokenization_spaces": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")


def _parts(texts: Iterable[str]) -> Iterator[str]:
    """Without the end token's spelling, and with endless words cut, since a merge costs the square of their length."""
    return (part for text in texts for document in text.split(END) for part in _LONG_RUN.split(document) if part)
