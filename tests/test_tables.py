import json
import runpy
from pathlib import Path

TABLES = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/tables.py"))


def test_the_docs_tables_are_those_of_the_records():
    assert [path.name for path, text in TABLES["pages"]().items() if text != path.read_text("utf-8")] == []


def test_strop_is_held_to_the_fastest_peer_that_finished_the_same_job(tmp_path):
    def row(engine, rank, speed, weights="bf16"):
        job = {"rank": rank, "weights": weights}
        ending = {"status": "ok" if speed else "oom", "error": None if speed else "too big", "agrees": True}
        return {"label": engine, "engine": engine, "job": job, "tokens_per_second": speed, "random_weights": 1} | ending

    rows = [row("strop", 1, 300), row("hf", 1, 100), row("liger", 1, 200), row("strop", 2, 900), row("hf", 2, None)]
    rows += [row("strop", 1, 500, "fp8"), row("hf", 1, 125, "fp8"), row("strop", 1, 280, "nf4")]
    record = {"kind": "bench", "card": {"name": "a card"}, "versions": {}, "rows": rows}
    (tmp_path / "some.json").write_text(json.dumps(record))
    text = TABLES["markdown"]("some", tmp_path)
    assert "| 300 | 1.50x |" in text and "| 900 |  |" in text and "`hf` failed: `too big`" in text
    assert "| 500 | 2.50x |" in text and "| 280 |  |" in text  # FP8 must beat the peers' 16 bits too
