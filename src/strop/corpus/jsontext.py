"""JSON as rows hold it: bounded, without repeated keys, and with numbers that remember their spelling."""

import json
from itertools import pairwise
from typing import Any

from strop.corpus.conversation import BadRow

MOST_CHARACTERS = 2**24
MOST_LEVELS = 64
TOO_LONG = f"the row is longer than the limit of {MOST_CHARACTERS:,} characters. Split it."
TOO_DEEP = f"the row is nested beyond the limit of {MOST_LEVELS} levels. Flatten it."


class Number(float):
    """An answer of 1.10 or 1e5 is learned as it was written."""

    spelling: str


def _number(spelling: str) -> Number:
    number = Number(spelling)
    number.spelling = spelling
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        repeated = next(key for key, following in pairwise(keys) if key == following)
        raise BadRow(f"the key {repeated!r:.60} occurs twice in one object. Keep one.")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_number, strict=False)


def parse(text: str, what: str = "the row") -> Any:
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except ValueError as error:
        raise BadRow(invalid(text, error, what)) from None
    if text.count("{") + text.count("[") > MOST_LEVELS:
        level = [value]
        for _ in range(MOST_LEVELS):
            level = [
                item
                for each in level
                for item in (each.values() if isinstance(each, dict) else each if isinstance(each, list) else ())
                if isinstance(item, dict | list)
            ]
        if level:
            raise BadRow(TOO_DEEP)
    return value


def invalid(text: str, error: ValueError, what: str) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return f"{what} holds a number with thousands of digits. Put it in quotes."
    found = text[error.pos : error.pos + 20].strip()
    return (
        f"{what} is not valid JSON ({error.msg.removesuffix(' at')} at {repr(found) if found else 'the end'}). "
        "Close every quote and bracket, use straight double quotes, and leave out comments and trailing commas."
    )
