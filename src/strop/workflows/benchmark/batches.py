"""A step's documents as the batches that transformers takes."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from strop.corpus.document import Document
from strop.corpus.packing import share_out

Batch = dict[str, NDArray[np.int64]]
IGNORED = -100


def padded(documents: Sequence[Document], capacity: int) -> Iterator[Batch]:
    """Rows sorted by length, at most `capacity` tokens to a batch. Padding on the right needs no attention mask."""
    left = sorted(documents, key=len, reverse=True)
    while left:
        width = len(left[0])
        rows = max(capacity // width, 1)
        some, left = left[:rows], left[rows:]
        ids, labels = np.zeros((len(some), width), np.int64), np.full((len(some), width), IGNORED, np.int64)
        for row, document in enumerate(some):
            ids[row, : len(document)], labels[row, : len(document)] = document.ids, _labels(document)
        yield {"input_ids": ids, "labels": labels}


def packed(documents: Sequence[Document], capacity: int) -> Iterator[tuple[Batch, list[int]]]:
    """Batches of one row, in which positions restart with each document; and the documents' lengths."""
    for some in share_out(documents, capacity):
        parts: dict[str, list[NDArray[np.integer]]] = {
            "input_ids": [document.ids for document in some],
            "labels": [_labels(document) for document in some],
            "position_ids": [np.arange(len(document)) for document in some],
        }
        yield {name: np.concatenate(each, dtype=np.int64)[None] for name, each in parts.items()}, list(map(len, some))


def _labels(document: Document) -> NDArray[np.int64]:
    labels = np.where(document.learned, document.ids, IGNORED).astype(np.int64)
    labels[0] = IGNORED
    return labels
