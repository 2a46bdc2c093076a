"""strop beside the best peer on each workload, from the records of `strop bench`, as an SVG picture."""

from collections.abc import Iterator, Mapping
from html import escape

from strop.benchmark.tables import Record, Row

# Each line's title, its record, and what picks its jobs there. A line that has no peer yet is left out.
LINES = [
    ("Qwen3 1.7B", "DPO, with its reference", "dpo", {}),
    ("TinyLlama 1.1B", "short examples", "alpaca", {"weights": "bf16"}),
    ("Gemma 4 E2B", "NF4, long conversations", "gemma-sft", {}),
    ("Gemma 4 E2B", "photos", "images", {"model": "gemma4_e2b_multimodal"}),
    ("Qwen3.5 4B", "photos", "images", {"model": "qwen35_4b_multimodal"}),
    ("Qwen3.5 4B", "rows of 4,096", "hybrid", {}),
    ("Gemma 4 E2B", "NF4, high ranks, worst case", "gemma-sweep", {}),
    ("Qwen3 0.6B", "all weights, rows of 2,048", "full", {}),
    ("Qwen3 0.6B", "rows of 2,048", "small", {"model": "qwen3_0_6b"}),
    ("Qwen3 1.7B", "rows of 2,048", "small", {"model": "qwen3_1_7b"}),
    ("Qwen3 30B-A3B", "experts, 8 of 48 layers", "moe", {}),
    ("Qwen3 8B", "FP8, rows of 4,096", "dense", {"weights": "fp8"}),
    ("Qwen3 8B", "rows of 4,096", "dense", {"weights": "bf16"}),
    ("Qwen3 8B", "NF4, rows of 4,096", "dense", {"weights": "nf4"}),
]
PEERS = {"hf": "transformers + PEFT", "liger": "Liger", "unsloth": "Unsloth"}
WIDTH, LEFT, LONGEST, TOP, PITCH, BAR = 760, 210, 385, 36, 38, 14
OURS, THEIRS, FAINT = "#1f5fa8", "#b4bcc6", "#57606a"


def rivals(record: Record, row: Row) -> list[Row]:
    """The peers' finished rows on the job of `row`. FP8 must beat their 16 bits too."""
    jobs = [row["job"]]
    if row["job"]["weights"] == "fp8":
        jobs.append(row["job"] | {"weights": "bf16"})
    return [
        each for each in record["rows"] if each["engine"] != "strop" and each["status"] == "ok" and each["job"] in jobs
    ]


def speed(row: Row) -> float:
    return row["tokens_per_second"]


def closest(record: Record, picks: Mapping[str, str]) -> tuple[Row, Row] | None:
    """strop's row and the best peer's, on the picked job where strop's lead is least."""
    ours = [row for row in record["rows"] if row["engine"] == "strop" and row["status"] == "ok"]
    ours = [row for row in ours if all(row["job"][key] == value for key, value in picks.items())]
    pairs = [(row, max(peers, key=speed)) for row in ours if (peers := rivals(record, row))]
    return min(pairs, key=lambda pair: speed(pair[0]) / speed(pair[1]), default=None)


def chart(records: Mapping[str, Record]) -> str:
    found = [(*line[:3], pair) for line in LINES if line[2] in records and (pair := closest(records[line[2]], line[3]))]
    gpus = " and ".join(sorted({records[name]["card"]["name"] for _, _, name, _ in found}))
    random = ", random weights" if any(ours["random_weights"] for *_, (ours, _) in found) else ""
    unit = LONGEST / max(1, *(speed(ours) / speed(theirs) for *_, (ours, theirs) in found))
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {TOP + PITCH * len(found) + 4}" '
        f'width="{WIDTH}" font-family="sans-serif" font-size="12" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="8" y="20"><tspan font-weight="bold">Tokens a second, beside the fastest peer.</tspan> '
        f'<tspan fill="{FAINT}">{escape(gpus)}{random}.</tspan></text>',
    ]
    for index, (model, job, _, pair) in enumerate(found):
        lines += [f'<g transform="translate({LEFT} {TOP + index * PITCH})">', *_bars(model, job, *pair, unit), "</g>"]
    return "\n".join([*lines, "</svg>", ""])


def _bars(model: str, job: str, ours: Row, theirs: Row, unit: float) -> Iterator[str]:
    ratio, below = speed(ours) / speed(theirs), BAR + 1
    peer = PEERS[theirs["engine"]] + (" in bf16" if theirs["job"] != ours["job"] else "")
    yield f'<text x="-10" y="11" text-anchor="end" font-weight="bold">{model}</text>'
    yield f'<text x="-10" y="{below + 11}" text-anchor="end" fill="{FAINT}">{job}</text>'
    yield f'<rect width="{ratio * unit:.1f}" height="{BAR}" fill="{OURS}"/>'
    yield f'<rect y="{below}" width="{unit:.1f}" height="{BAR}" fill="{THEIRS}"/>'
    lead = f'<tspan font-weight="bold" fill="{OURS}">{ratio:.2f}x</tspan>'
    yield f'<text x="{ratio * unit + 6:.1f}" y="11">{lead} strop, {speed(ours):,.0f}</text>'
    yield f'<text x="{unit + 6:.1f}" y="{below + 11}" fill="{FAINT}">{peer}, {speed(theirs):,.0f}</text>'
