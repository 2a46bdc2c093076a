"""From passages to token files."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from strop.corpus.passages import Passage
from strop.corpus.tokenfiles import DTYPES, TRAIN, VALIDATION
from strop.corpus.vocabulary import unprefixed

VALIDATION_SHARE, VALIDATION_TOKENS = 0.05, 4_000_000
_BATCH_CHARACTERS = 2**20


def write(
    folder: Path, passages: Iterable[Passage], start: str | None, end: str, holdout: float | None
) -> tuple[str, dict[str, Any]]:
    """Write the files with the tokenizer that `folder` holds. Returns the type of the ids, and facts to describe."""
    spec = json.loads((folder / "tokenizer.json").read_bytes())
    opening, continuing = Tokenizer.from_str(json.dumps(spec)), unprefixed(spec)
    id_of = opening.get_vocab()
    size = max(id_of.values()) + 1
    dtype = "uint16" if size <= 2**16 else "uint32"
    bos, eos = [id_of[start]] if start and start != end else [], id_of[end]
    documents = text_bytes = 0
    with open(folder / TRAIN, "wb") as file:
        for batch in _batches(passages):
            # Each call spreads its texts over the cores.
            firsts = iter(opening.encode_batch_fast([p.text for p in batch if p.opens], add_special_tokens=False))
            others = iter(
                continuing.encode_batch_fast([p.text for p in batch if not p.opens], add_special_tokens=False)
            )
            lists: list[list[int]] = []
            for passage in batch:
                ids = next(firsts if passage.opens else others).ids
                before = bos if passage.opens and ids[:1] != bos else []
                lists += [before, ids, [eos] if passage.ends and ids[-1:] != [eos] else []]
                documents, text_bytes = documents + passage.ends, text_bytes + len(passage.text.encode())
            file.write(np.fromiter(chain.from_iterable(lists), DTYPES[dtype]).tobytes())
    _set_aside(folder, np.dtype(DTYPES[dtype]), holdout, opening, eos)
    return dtype, {"vocabulary": size, "end_id": eos, "documents": documents, "text_bytes": text_bytes}


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, size = [], 0
    for passage in passages:
        batch.append(passage)
        size += len(passage.text) + 64  # a passage takes memory, however short
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _set_aside(folder: Path, dtype: np.dtype[Any], holdout: float | None, tokenizer: Tokenizer, eos: int) -> None:
    """Move the end of the training file to the validation file. Only now is it known how many tokens there are."""
    total = (folder / TRAIN).stat().st_size // dtype.itemsize
    count = round(min(VALIDATION_SHARE * total, VALIDATION_TOKENS) if holdout is None else holdout * total)
    if holdout == 0 or total < 4:
        return
    count = min(max(count, 2), total - 2)
    # It begins with a document if one begins within its first half, and otherwise with a whole character.
    cut = total - count
    near = np.fromfile(folder / TRAIN, dtype, min(count // 2, 2**22), offset=(cut - 1) * dtype.itemsize)
    if (near == eos).any():
        cut += int((near == eos).argmax())
    else:
        ids = near[1:65].tolist()
        cut += next((at for at in range(len(ids)) if tokenizer.decode(ids[at : at + 4])[:1] != "\ufffd"), 0)
    with open(folder / TRAIN, "rb") as source, open(folder / VALIDATION, "wb") as target:
        source.seek(cut * dtype.itemsize)
        shutil.copyfileobj(source, target)
    os.truncate(folder / TRAIN, cut * dtype.itemsize)
