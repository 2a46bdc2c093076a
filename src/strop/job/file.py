"""The YAML spelling of options."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from strop.job.errors import UserError, suggestion

MOST_BYTES = 2**20


def read_options(path: str | Path, known: Collection[str]) -> dict[str, tuple[Any, int]]:
    """Each option that the file sets, by field name, with its line.

    Values stay text, or lists of text, for the fields' types to convert: YAML's own guesses
    would read `2e-4` as text and `007` as a number. An empty value leaves the default.
    """
    try:
        with open(path, "rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise UserError(f"{path} is larger than 1 MiB, so it is no options file. Data files go in DATA.")
        root = yaml.compose(content, yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path of the options file.") from None
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise UserError(f"{path} is not valid YAML in UTF-8: {problem:.300}. Write `name: value` lines.") from None
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} holds no options. Write one `name: value` to a line.")

    options: dict[str, tuple[Any, int]] = {}
    seen = set()
    for key, value in root.value:
        line, name = key.start_mark.line + 1, str(key.value).replace("-", "_")
        if name not in known:
            raise UserError(f"{path}, line {line}: unknown option {key.value!r:.60}.{suggestion(name, known)}")
        if name in seen:
            raise UserError(f"{path}, line {line}: {name} is set twice. Keep one.")
        seen.add(name)
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise UserError(f"{path}, line {line}: {name} is nested. Give one value, or a list of values.")
        if isinstance(value, yaml.SequenceNode):
            options[name] = [item.value for item in items], line
        elif not value.tag.endswith(":null"):
            options[name] = value.value, line
    return options
