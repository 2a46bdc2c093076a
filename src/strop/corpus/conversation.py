"""What every row becomes, whatever its shape."""

from dataclasses import dataclass
from typing import Any


class BadRow(Exception):
    """A row that cannot be read. The message gives the cause and the cure; whoever catches it adds the place."""


class Refused(BadRow):
    """A row that shows the data as a whole to be unfit, so that skipping it would mend nothing."""


@dataclass(frozen=True, slots=True)
class Conversation:
    # As chat templates take them: role, content as text, and perhaps reasoning_content, tool_calls, name, tool_call_id.
    # An answer that is unfinished has cut_off.
    messages: list[dict[str, Any]]
    # Positions of the answers that may be learned.
    answers: list[int]
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True, slots=True)
class Text:
    """Raw text. A long file comes in blocks, of which only the last one `ends`."""

    text: str
    ends: bool = True
