"""Which column plays which part, and so from a row to a conversation or raw text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from strop.corpus.conversation import BadRow, Conversation, Refused, Text
from strop.corpus.messages import absent, as_text, conversation, listed
from strop.job import UserError
from strop.job.errors import suggestion

# The usual names of each part. Names after a bar count only where none before it is present.
_NAMES = {
    "messages": "messages conversations conversation | chat dialog dialogue turns",
    "prompt": "prompt instruction question query problem | user human input inputs q",
    "answer": "answer output response completion solution | assistant bot reply outputs target targets a | code",
    "input": "input context",
    "system": "system system_prompt system_message",
    "reasoning": "reasoning reasoning_content thinking",
    "history": "history",
    "tools": "tools functions",
    "text": "text | content document",
}
_REJECTED = {"rejected", "rejected_response", "response_rejected", "rejected_messages", "non_preferred_output"}
_MEDIA = {"image", "images", "audio", "audios", "video", "videos"}
Columns = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Shape:
    parts: dict[str, str]  # the column of each part
    labels: tuple[str, ...]  # columns that may mark a row as unwanted
    media: tuple[str, ...]
    description: str


def named_columns(specs: Sequence[str]) -> Columns:
    """The pairs of part and column that --columns gives."""
    parts = {name: part for part, names in _NAMES.items() for name in names.split("|")[0].split()}
    columns: dict[str, str] = {}
    for spec in specs:
        for pair in spec.split(",") if spec.count("=") > 1 else [spec]:
            name, _, column = (word.strip() for word in pair.partition("="))
            if name not in parts or not column:
                raise UserError(
                    f"--columns cannot be {pair!r:.60}. Give PART=COLUMN, where PART is one of {', '.join(_NAMES)}."
                    + (suggestion(name, parts) if column else "")
                )
            if parts[name] in columns:
                raise UserError(f"--columns names the {parts[name]} twice. Keep one.")
            columns[parts[name]] = column
    if ("text" in columns and len(columns) > 1) or ("messages" in columns and columns.keys() & {"prompt", "input"}):
        raise UserError("--columns mixes shapes. Name the text, or the messages, or the prompt and the answer.")
    return tuple(columns.items())


def interpret(row: Any, columns: Columns, before_input: str) -> tuple[Conversation | Text, str]:
    """What the row holds, and a description of its shape. `before_input` joins an instruction to its input."""
    if isinstance(row, list) and row and isinstance(row[0], dict):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise BadRow(f'{row!r:.40} is no row. Write an object, such as {{"messages": [...]}} or {{"text": "..."}}.')
    shape = shape_of(tuple(key for key, value in row.items() if not absent(value)), columns)
    cells = {part: row[column] for part, column in shape.parts.items()}
    if "text" in cells:
        return Text(as_text(cells["text"], "the text")), shape.description
    for column in shape.labels:
        label = str(row[column]).strip().lower()
        if label == "false" or (label in ("0", "0.0", "-1") and not columns):
            raise Refused(
                f"this is preference data: {column!r} is {label}, which marks an unwanted answer, and strop learns "
                "every answer it is given. Keep only the wanted rows, or drop the column if it means something else."
            )
    for column in shape.media:
        if row[column]:
            raise BadRow(f"the row has {column!r}, and strop trains on text alone. Remove the column.")
    return conversation(_messages(cells, before_input), cells.get("tools")), shape.description


def _messages(cells: dict[str, Any], before_input: str) -> list[Any]:
    messages = []
    for pair in listed(cells.get("history"), "the history"):
        if isinstance(pair, list) and len(pair) == 2:
            messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
        else:
            messages.append(pair)
    if "messages" in cells:
        if isinstance(cells["messages"], str) and not cells["messages"].lstrip().startswith("["):
            raise BadRow("the conversation is no list of messages. Give one, or name other columns with --columns.")
        messages += listed(cells["messages"], "the conversation")
    elif _is_messages(cells["prompt"]):
        messages += cells["prompt"]
    else:
        prompt, extra = as_text(cells["prompt"], "the prompt"), as_text(cells.get("input", ""), "the input")
        if extra.strip():
            prompt = prompt + before_input + extra if prompt.strip() else extra
        if not prompt.strip():
            raise BadRow("the prompt is empty. Fill it in, or remove the row.")
        messages.append({"role": "user", "content": prompt})

    if "answer" in cells:
        if _is_messages(cells.get("messages", cells.get("prompt"))):  # turns given as the prompt are context
            messages = [each | {"weight": 0} if isinstance(each, dict) else each for each in messages]
        answer = [cells["answer"]] if _is_messages([cells["answer"]]) else cells["answer"]
        if not _is_messages(answer):
            answer = [{"role": "assistant", "content": as_text(answer, "the answer")}]
            if "reasoning" in cells:
                answer[0]["reasoning_content"] = cells["reasoning"]
        elif answer[0].get("role", answer[0].get("from")) in ("system", "user", "human"):
            raise BadRow("the answer holds the prompt too. Name its column with --columns messages=COLUMN.")
        messages += answer
    system = as_text(cells.get("system", ""), "the system prompt")
    if system.strip() and not (_is_messages(messages) and messages[0].get("role", messages[0].get("from")) == "system"):
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _is_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first) and len(first) > 1


def _plain(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


@lru_cache(maxsize=256)
def shape_of(keys: tuple[str, ...], columns: Columns) -> Shape:
    """The shape of a row that has values under `keys`."""
    found = ", ".join(f"{key!r:.40}" for key in keys[:20]) or "no values"
    parts = {}
    for part, column in columns:
        matches = [key for key in keys if key == column] or [key for key in keys if _plain(key) == _plain(column)]
        if matches:
            parts[part] = matches[0]
        elif part in ("messages", "prompt", "answer", "text"):
            raise BadRow(f"--columns names {column!r}, but the row has {found}.{suggestion(column, keys)}")
    named = dict(columns)
    if not named.keys() & {"messages", "answer", "text"} and _REJECTED & set(map(_plain, keys)):
        raise Refused(
            "this is preference data, with chosen and rejected answers, and strop trains on wanted answers only. "
            "To learn the chosen ones, give --columns answer=chosen, or messages=chosen if they hold the prompt too."
        )

    def find(part: str) -> bool:
        for names in () if part in named else _NAMES[part].split("|"):
            matches = [key for key in keys if _plain(key) in names.split() and key not in parts.values()]
            if len(matches) > 1:
                choices = " and ".join(map(repr, matches))
                raise BadRow(f"{choices} could each be the {part}. Choose with --columns {part}=COLUMN.")
            if matches:
                parts[part] = matches[0]
                break
        return part in parts

    if "text" in named:
        pass
    elif "prompt" not in named and find("messages"):
        find("system"), find("tools")
    elif all([find("prompt"), find("answer")]):
        for part in ("input", "system", "reasoning", "history", "tools"):
            find(part)
    elif parts or not find("text"):
        missing = "answer" if "prompt" in parts else "prompt" if "answer" in parts else "conversation or text"
        raise BadRow(
            f"found no {missing} in a row with {found}. Fill it in, or name the columns: "
            "--columns prompt=COLUMN answer=COLUMN, or messages=COLUMN, or text=COLUMN."
            + ("" if parts else " In a table, the columns' names must be on the first line.")
        )
    used = " ".join(f"{part}={parts[part]}" for part in _NAMES if part in parts)
    unused = ", ".join(key for key in keys if key not in parts.values())
    return Shape(
        parts,
        labels=tuple(key for key in keys if _plain(key) in ("label", "kto_tag") and key not in parts.values()),
        media=tuple(key for key in keys if _plain(key) in _MEDIA and not columns),
        description=used + (f" (not used: {unused:.200})" if unused else ""),
    )
