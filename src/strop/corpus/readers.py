"""From files to rows. A format is one function."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from datetime import date, time
from decimal import Decimal
from itertools import chain
from pathlib import PurePath
from typing import IO, Any, NamedTuple

from strop.corpus.conversation import BadRow, Text
from strop.corpus.jsontext import MOST_CHARACTERS, TOO_DEEP, TOO_LONG, invalid
from strop.job import UserError


class Row(NamedTuple):
    source: str  # as in "chats.jsonl, line"
    number: int
    # JSON text, which is left for the workers to parse; or cells by column; or raw text; or why there is no row.
    value: str | dict[str, Any] | Text | BadRow
    size: int

    @property
    def place(self) -> str:
        return f"{self.source} {self.number}"


_BLOCK = 2**18
_SPACE = re.compile(r"\s*")


def _text(stream: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(stream, encoding="utf-8-sig")


def _lines(name: str, text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MOST_CHARACTERS + 1), ""), 1):
        if len(line) > MOST_CHARACTERS:
            raise UserError(f"{name}, line {number}: {TOO_LONG}")
        yield line


def _json(name: str, stream: IO[bytes]) -> Iterator[Row]:
    """JSON and JSON Lines, which people save under each other's names."""
    text = _text(stream)
    head = text.read(_BLOCK).lstrip()
    text.seek(0)
    first, _, rest = (part.strip() for part in head.partition("\n"))
    if ".json" in PurePath(name.lower()).suffixes:
        by_line = first[:1] + first[-1:] in ("{}", "[]") and bool(rest)
    else:
        by_line = first not in ("[", "{") and (rest[:1] == "[" or not first.startswith("["))
    if not by_line:
        yield from _Values(name, text).rows()
        return
    source = f"{name}, line"
    for number, line in enumerate(_lines(name, text), 1):
        if line := line.lstrip("\ufeff").strip():  # files that were joined keep their byte-order marks
            yield Row(source, number, line, len(line))


class _Values:
    """The rows of a JSON document of any size: a list of them, an object around such a list, or one after another."""

    _decode = json.JSONDecoder(strict=False).raw_decode
    _wrapper = re.compile(r'\{\s*"(data|rows|train|examples|items|records)"\s*:\s*(?=\[)')

    def __init__(self, name: str, text: IO[str]) -> None:
        self._source, self._text = f"{name}, line", text
        self._buffer, self._at, self._line = "", 0, 1

    def rows(self) -> Iterator[Row]:
        while self._peek():
            if wrapper := self._wrapper.match(self._buffer, self._at):
                self._move(wrapper.end())
            if self._take("["):
                while not self._take("]"):
                    yield self._value()
                    if not self._take(",") and self._peek() != "]":
                        raise self._error("the JSON list needs a comma or its closing bracket here. Is it cut short?")
                if wrapper and not self._take("}"):
                    raise self._error(f"the object has more than {wrapper[1]!r}. Save the list of rows alone.")
            else:
                yield self._value()

    def _error(self, message: str, later: int = 0) -> UserError:
        return UserError(f"{self._source} {self._line + later}: {message}")

    def _move(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        rest = self._buffer[self._at :]
        self._buffer, self._at = rest + self._text.read(max(_BLOCK, len(rest))), 0
        return len(self._buffer) > len(rest)

    def _peek(self) -> str:
        while True:
            self._move(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _value(self) -> Row:
        self._peek()
        while True:
            try:
                end = self._decode(self._buffer, self._at)[1]
                break
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except ValueError as error:
                at = getattr(error, "pos", self._at)
                problem = self._error(invalid(self._buffer, error, "this"), self._buffer.count("\n", self._at, at))
                unfinished = "Unterminated" in str(error) or len(self._buffer) - at < 16
                if unfinished and len(self._buffer) - self._at > MOST_CHARACTERS:
                    raise self._error(TOO_LONG) from None
                if not (unfinished and self._fill()):
                    raise problem from None
        if end - self._at > MOST_CHARACTERS:
            raise self._error(TOO_LONG)
        row = Row(self._source, self._line, self._buffer[self._at : end], end - self._at)
        self._move(end)
        return row


def _table(name: str, stream: IO[bytes]) -> Iterator[Row]:
    """CSV and TSV. Every cell is text."""
    lines, skipped = _lines(name, _text(stream)), 0
    for first in lines:
        if first.strip(",;\t\n ") and not re.fullmatch(r"sep=.\n", first):
            break
        skipped += 1
    else:
        return
    usual = "\t" if ".tsv" in name.lower() else ","
    delimiter = max(usual + ",;\t|", key=re.sub(r'"[^"]*"', "", first).count)
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    reader = csv.reader(chain([first], lines), delimiter=delimiter, strict=True)
    source, number = f"{name}, line", skipped + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        if repeated := [cell for cell in header if cell and header.count(cell) > 1]:
            raise UserError(f"{source} {number}: two columns are named {repeated[0]!r:.60}. Rename one.")
        width = max((index + 1 for index, cell in enumerate(header) if cell), default=0)
        number = skipped + reader.line_num + 1
        for cells in reader:
            if any(map(str.strip, cells)) and cells != header:
                value: dict[str, str] | BadRow = {key: cell for key, cell in zip(header, cells, strict=False) if key}
                if len(cells) < width or any(map(str.strip, cells[width:])):
                    value = BadRow(
                        f"the row has {len(cells)} cells, and the header on line {skipped + 1} has {width}. "
                        f"Begin the file with the columns' names, and put quotes around cells that hold {delimiter!r}."
                    )
                yield Row(source, number, value, sum(map(len, cells)))
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        cure = "Put quotes around a cell that holds quotes, and double those inside."
        problem = TOO_LONG if "limit" in str(error) else f"a quote is out of place ({error}). {cure}"
        raise UserError(f"{source} {number}: {problem}") from None


def _plain(name: str, stream: IO[bytes]) -> Iterator[Row]:
    """One text, in blocks that end with a line."""
    text, number = _text(stream), 1
    block = text.read(_BLOCK) + text.readline(_BLOCK)
    while block:
        following = text.read(_BLOCK) + text.readline(_BLOCK)
        if "\0" in block:
            raise UnicodeError
        if following.isspace() and len(following) < _BLOCK:
            block, following = block + following, ""
        yield Row(f"{name}, line", number, Text(block, ends=not following), len(block))
        number, block = number + block.count("\n"), following


def without_nulls(value: Any) -> Any:
    """Arrow gives each object every key that any has, as null: tool schemas and arguments would gain them."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def as_json(row: Any) -> str | BadRow:
    """A row that Python holds, as a JSON file would."""
    try:
        text = json.dumps(row, ensure_ascii=False, default=_listed)
    except (RecursionError, ValueError):
        return BadRow(TOO_DEEP)
    except TypeError as error:
        return BadRow(f"the row is not plain data ({error}). Give dicts, lists, text and numbers.")
    return text if len(text) <= MOST_CHARACTERS else BadRow(TOO_LONG)


def _listed(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers, as pandas gives them
        return value.tolist()
    if hasattr(value, "items"):
        return dict(value.items())
    if isinstance(value, date | time | Decimal):
        return str(value)
    return [{"type": type(value).__name__}]  # refused by name, if its column is used


def _parquet(name: str, stream: IO[bytes]) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(stream).iter_batches(256, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        yield from python_rows(name, map(without_nulls, rows))
    except pyarrow.ArrowException as error:
        raise UserError(f"{name} is not readable as Parquet ({error!s:.200}). Write or fetch it again.") from None


def python_rows(name: str, rows: Iterable[Any]) -> Iterator[Row]:
    for number, value in enumerate(map(as_json, rows), 1):
        yield Row(f"{name}, row", number, value, len(value) if isinstance(value, str) else 0)


def _zip(name: str, stream: IO[bytes]) -> Iterator[Row]:
    with zipfile.ZipFile(stream) as archive:
        for member in data_files(archive.namelist()):
            if not member.lower().endswith(".zip"):
                with archive.open(member) as inner:
                    yield from read(f"{name}/{member}", inner)


_FORMATS: dict[str, Callable[[str, IO[bytes]], Iterator[Row]]] = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], _json),
    **dict.fromkeys([".csv", ".tsv"], _table),
    **dict.fromkeys([".txt", ".md"], _plain),
    ".parquet": _parquet,
    ".zip": _zip,
}
_COMPRESSIONS: dict[str, Callable[[IO[bytes]], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
KINDS = f"{', '.join(_FORMATS)}, also compressed as {', '.join(_COMPRESSIONS)}"


def format_of(name: str) -> str | None:
    path = PurePath(name.lower())
    suffix = path.with_suffix("").suffix if path.suffix in _COMPRESSIONS else path.suffix
    return suffix if suffix in _FORMATS else None


def data_files(names: Iterable[str]) -> list[str]:
    """Those of a folder's files that hold data, in order. Hidden files and those that describe the others do not."""
    about = re.compile(r"(^|/)(\.|__MACOSX|(readme|licen[cs]e|sources|dataset_infos?|state)\.\w+$)", re.IGNORECASE)
    return sorted(name for name in names if format_of(name) and not about.search(name))


def read(name: str, stream: IO[bytes]) -> Iterator[Row]:
    if unpack := _COMPRESSIONS.get(PurePath(name.lower()).suffix):
        stream = unpack(stream)
    try:
        yield from _FORMATS[str(format_of(name))](name, stream)
    except UnicodeError:
        raise UserError(f"{name} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as CSV UTF-8).") from None
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UserError(f"{name} cannot be read ({error}). Write or fetch it again.") from None
