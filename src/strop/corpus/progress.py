"""What preparing data writes to a terminal."""

import re
import sys
import time
from collections.abc import Generator, Iterable
from typing import TypeVar

T = TypeVar("T")
QUIET_SECONDS = 2.0
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With control characters spelled out, so that data cannot steer a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def shown(items: Iterable[tuple[T, float]]) -> Generator[T, None, None]:
    """Pass the items on, and show the share that comes with each: a bar on a terminal, plain lines in a log."""
    terminal, drawn = sys.stderr.isatty(), False
    due = time.monotonic() + QUIET_SECONDS
    try:
        for count, (item, share) in enumerate(items, 1):
            if time.monotonic() >= due:
                due, drawn = time.monotonic() + (0.2 if terminal else 15), terminal
                bar = f"[{'#' * round(30 * share):-<30}] " if terminal else ""
                print(f"tokenising {bar}{share:4.0%}, {count:,} rows", end="\r" if terminal else "\n", file=sys.stderr)
            yield item
    finally:
        if drawn:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
