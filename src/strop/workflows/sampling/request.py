"""What a sampler is asked, and what it gives."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Request:
    messages: list[dict[str, Any]]
    prompt: tuple[int, ...]  # the messages in the chat template
    most: int  # tokens of the answer, its stop token included
    temperature: float  # 0 is greedy
    seed: int

    @property
    def longest(self) -> int:
        return len(self.prompt) + self.most


@dataclass(frozen=True)
class Rule:
    """What all the requests of one call share."""

    top_k: int  # 0 keeps all
    top_p: float
    stops: tuple[int, ...]


@dataclass(frozen=True)
class Answer:
    text: str  # without the stop token
    cut_off: bool
    tokens: int | None  # a server may not say
    reasoning: str = ""  # where a server gives it apart
