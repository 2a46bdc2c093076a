"""The docs' tables, from the records in benchmarks/results/.

    python benchmarks/tables.py            rewrite the tables in README.md and docs/
    python benchmarks/tables.py NAME...    print those of results/NAME.json

A page asks for a table with the line `<!-- table: NAME... -->`, and the line `<!-- end of table -->` after it.
The records are also drawn, as docs/speed.svg and docs/predictions.svg.
"""

import json
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from bars import chart, rivals, speed
from scatter import plot

from strop.benchmark.tables import Record, Row, Table, comparison, figure, gib, pairs, tabulate

ROOT = Path(__file__).parents[1]
PLACE = re.compile(r"^(<!-- table: ([\w -]+) -->\n).*?^(<!-- end of table -->)", re.DOTALL | re.MULTILINE)


def against_peers(record: Record, value: Callable[[Row], float], best: Callable) -> Callable[[Row], str]:
    """The cell that gives strop's figure over the best peer's on the same job."""

    def cell(row: Row) -> str:
        peers = [value(other) for other in rivals(record, row)]
        return f"{value(row) / best(peers):.2f}x" if peers and row["engine"] == "strop" else ""

    return cell


def of_bench(record: Record) -> Table:
    columns = pairs(record) | {
        "tokens/s": figure("tokens_per_second", ",.0f"),
        "of the best peer": against_peers(record, speed, max),
        "of the limit": figure("share_of_limit", ".0%"),
        "peak GiB": gib("peak_bytes"),
        "agrees": lambda row: {True: "yes", False: "no", None: "-"}[row["agrees"]],
    }
    if any(row.get("sampling_seconds") for row in record["rows"]):  # each engine samples its own answers
        seconds = {"step, s": lambda row: f"{row['step_seconds']['median']:.2f}"}
        seconds["of which sampling"] = figure("sampling_seconds", ".2f")
        columns = seconds | {head: columns[head] for head in ("tokens/s", "of the best peer", "peak GiB")}
    elif all(row["engine"] == "strop" for row in record["rows"]):
        del columns["of the best peer"], columns["agrees"]
    return tabulate(record["rows"], columns)


def of_plans(record: Record) -> Table:
    """Each record's first row, which is the planner's choice, beside the other plans of its job."""

    def others(row: Row, status: str) -> list[Row]:
        return [other for other in record["rows"] if other["job"] == row["job"] and other["status"] == status]

    columns = {
        "the chosen plan, tokens/s": figure("tokens_per_second", ",.0f"),
        "of the fastest": lambda row: f"{speed(row) / max(map(speed, others(row, 'ok'))):.1%}",
        "plans that fit": lambda row: str(len(others(row, "ok"))),
        "that did not": lambda row: str(len(others(row, "oom"))),
    }
    return tabulate([row for row in record["rows"] if ":" not in row["label"]], columns)


def of_startup(record: Record) -> Table:
    columns = {}
    for state in ("cold", "warm"):
        columns[f"{state}, s"] = lambda row, state=state: f"{row[state]['seconds']:.1f}"
        columns[f"{state}, of the best peer"] = against_peers(record, lambda row, s=state: row[s]["seconds"], min)
    return tabulate(record["rows"], columns)


def of_comparison(record: Record) -> Table:
    """Its losses alone: a comparison is not timed with the care that a benchmark is."""
    table = comparison(record)
    kept = table.heads.index("seconds")
    return Table(table.heads[:kept], [row[:kept] for row in table.rows])


def of_breakdown(record: Record) -> Table:
    def share(kind: str) -> Callable[[Row], str]:
        return lambda row: f"{row['seconds_by_kind'].get(kind, 0) / row['step_seconds']:.0%}"

    kinds = [kind for row in record["rows"] for kind in row.get("seconds_by_kind", ()) if kind != "unlabelled"]
    columns = {"step, ms": figure("step_seconds", ",.1f", 0.001)} | {kind: share(kind) for kind in kinds}
    return tabulate(record["rows"], columns)


def of_whole_run(record: Record) -> Table:
    columns = {
        "steps": figure("steps", ",.0f"),
        "seconds in all": figure("seconds", ",.1f"),
        "predicted over those": lambda row: f"{row['predicted']['seconds'] / row['seconds']:.2f}",
        "tokens/s": figure("tokens_per_second", ",.0f"),
        "median of the second half": figure("steady_tokens_per_second", ",.0f"),
    }
    if any("bench_tokens_per_second" in row for row in record["rows"]):
        columns["in `bench`"] = figure("bench_tokens_per_second", ",.0f")
    return tabulate(record["rows"], columns)


def of_decoding(record: Record) -> Table:
    columns = {"tokens/s": figure("tokens_per_second", ",.0f"), "of the limit": figure("share_of_limit", ".0%")}
    return tabulate(record["rows"], columns | {"peak GiB": gib("peak_bytes")})


def of_sampling(record: Record) -> Table:
    columns = {
        "useful tokens/s": figure("tokens_per_second", ",.0f"),
        "seconds": figure("seconds", ".1f"),
        "peak GiB": gib("peak_bytes"),
        "tokens that an uncached forward pass finds likely": figure("plausible", ".1%"),
    }
    return tabulate(record["rows"], columns)


def of_sweep(record: Record) -> Table:
    columns = {"steps": figure("steps", ",.0f"), "held-out loss": figure("eval_loss", ".3f")}
    if any(row["seconds"] for row in record["rows"]):  # not if the GPU had other work
        columns["seconds"] = figure("seconds", ".2f")
    return tabulate(record["rows"], columns)


def of_choices(record: Record) -> Table:
    columns = {"held-out loss": figure("eval_loss", ".3f"), "with noise": figure("eval_loss_with_noise", ".3f")}
    return Table(["", *columns], [[row["label"], *(cell(row) for cell in columns.values())] for row in record["rows"]])


TABLES = {
    "bench": of_bench,
    "startup": of_startup,
    "compare": of_comparison,
    "breakdown": of_breakdown,
    "whole-run": of_whole_run,
    "decoding": of_decoding,
    "sampling": of_sampling,
    "sweep": of_sweep,
}


def combined(names: Sequence[str], results: Path) -> Record:
    """Records of one kind and GPU as one. Where there are several, each row goes by its record's name."""
    records = {name: json.loads((results / f"{name}.json").read_bytes()) for name in names}
    if len(records) == 1:
        return records[names[0]]
    if len({(record["kind"], record["card"]["name"]) for record in records.values()}) > 1:
        raise ValueError(f"{' and '.join(names)} differ in kind or GPU")
    rows = [
        row | {"label": row["label"].replace("strop", name, 1)}
        for name, record in records.items()
        for row in record["rows"]
    ]
    return records[names[0]] | {"rows": rows}


def markdown(names: str, results: Path = ROOT / "benchmarks/results") -> str:
    record, plans = combined(names.split(), results), names.startswith("plans-")
    if record["kind"] == "choices":  # whose rows are no engines
        return of_choices(record).markdown() + "\n"
    table = (of_plans if plans else TABLES[record["kind"]])(record)
    table = Table(table.heads, [[f"`{label}`", *cells] for label, *cells in table.rows])
    used = {"torch", "transformers"} | {row["engine"].replace("liger", "liger_kernel") for row in record["rows"]}
    if any(row["engine"] != "strop" and row.get("job", {}).get("objective", "sft") != "sft" for row in record["rows"]):
        used.add("trl")
    versions = ", ".join(f"{library} {number}" for library, number in record["versions"].items() if library in used)
    random = ", random weights" if any(row["random_weights"] for row in record["rows"]) else ""
    lines = [f"{record['card']['name']}{random}; {versions}.", record.get("verdict")]
    failed = [row for row in record["rows"] if row["error"] and not (plans and row["status"] == "oom")]
    lines += [f"`{row['label']}` failed: `{row['error'][-200:].strip()}`" for row in failed]
    return f"{table.markdown()}\n\n{' '.join(' '.join(filter(None, lines)).split())}\n"


def pages() -> dict[Path, str]:
    """Each page as it should be."""
    paths = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    texts = {path: PLACE.sub(lambda at: at[1] + markdown(at[2]) + at[3], path.read_text("utf-8")) for path in paths}
    records = {path.stem: json.loads(path.read_bytes()) for path in (ROOT / "benchmarks/results").glob("*.json")}
    texts[ROOT / "docs/speed.svg"] = chart(records)
    if "predictions" in records:
        texts[ROOT / "docs/predictions.svg"] = plot(records["predictions"])
    return texts


if __name__ == "__main__":
    if names := sys.argv[1:]:
        print(*map(markdown, names), sep="\n")
    else:
        for path, text in pages().items():
            path.write_text(text, "utf-8")
