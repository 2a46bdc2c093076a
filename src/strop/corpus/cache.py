"""Folders that are made once, named by what they were made from."""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from strop.job import UserError

# Raise it with any change to what is stored, or to the tokens and masks that a row gives.
FORMAT = 6


def file_digest(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the file.") from None


def cached(kind: str, key: Any, make: Callable[[Path], None]) -> Path:
    """The folder that `make` filled for `key`. It appears whole or not at all."""
    name = hashlib.sha256(json.dumps([FORMAT, key]).encode()).hexdigest()[:32]
    folder = _root() / kind / name
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix="unfinished-") as scratch:
            draft = Path(scratch, name)
            draft.mkdir()
            make(draft)
            draft.rename(folder)
    except OSError as error:
        if not folder.is_dir():  # else another process made it meanwhile
            raise UserError(f"cannot write to {folder.parent}: {error}. Set STROP_CACHE to another folder.") from None
    return folder


def _root() -> Path:
    usual = os.environ.get("XDG_CACHE_HOME") or ("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    return Path(os.environ.get("STROP_CACHE") or Path(usual, "strop")).expanduser().absolute()
