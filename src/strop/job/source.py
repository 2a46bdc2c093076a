"""Where a model's files are: in a folder, or on the Hub."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from strop.job.errors import UserError


def fetch(name: str, patterns: Sequence[str]) -> Path:
    """The folder of the model `name`. From the Hub, the files that match `patterns` are downloaded first."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(f"{name} is a file. Give a model's folder, or its Hub name.")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"{name}: no such folder. Give a model's folder, or its Hub name.")

    import huggingface_hub
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))
    except errors.GatedRepoError:
        raise UserError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"{name} is neither a folder nor a model on the Hub. Check the name; for a private one, `hf auth login`."
        ) from None
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(
            f"{name} is no folder, and could not be fetched from the Hub ({reason:.150}). "
            "Check the name and the connection."
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    """One of a model's JSON files."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Give a folder that holds the whole model.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Mend it, or fetch it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Mend it, or fetch it again.")
    return content
