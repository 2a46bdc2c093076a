import json
import re
from itertools import cycle
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import tiny

import strop
from strop.cli.main import main
from strop.job.commands import Gpu

RESULTS = Path(__file__).parents[2] / "benchmarks/results"
ROWS = [
    pytest.param(row, record["card"]["name"].split()[1].lower(), id=f"{name} {row['label']}")
    for name in ("dense", "dense-memory", "small", "hybrid", "gemma-sweep", "plans-small", "plans-gemma")
    for record in [json.loads((RESULTS / f"{name}.json").read_text())]
    for row in record["rows"]
    if row["engine"] == "strop" and row["status"] == "ok"
]


@pytest.fixture
def config(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral", "vocab_size": 32000, **sizes}))
    return str(tmp_path / "config.json")


@pytest.mark.parametrize(("row", "gpu"), ROWS)
def test_predictions_are_near_the_records(shared, row, gpu):
    job = strop.Job(**row["job"] | {"model": shared / "shapes" / Path(row["job"]["model"]).with_suffix(".json")})
    result = strop.plan(job, plan=strop.Plan(**row["plan"] | {"memory": None}), gpu=gpu)
    assert result["peak_bytes"] == pytest.approx(row["peak_bytes"], rel=0.1)
    assert result["tokens_per_second"] == pytest.approx(row["tokens_per_second"], rel=0.2)
    assert (result["parameters"], result["trainable_parameters"]) == (row["parameters"], row["trainable_parameters"])


def test_named_gpus_from_a_config_alone(config, capsys):
    assert main(["plan", config, "--gpu", "l4", "h100", "--tokens", "2e9", "--price", "0.8", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    l4, h100 = result["rows"]
    assert result["parameters"] == 7_241_732_096  # Mistral 7B's
    assert result["fits"] and result["peak_bytes"] == l4["peak_bytes"] < 22.5 * 2**30
    assert l4["seconds"] == pytest.approx(2e9 / l4["tokens_per_second"])
    assert l4["cost"] == pytest.approx(0.8 * l4["seconds"] / 3600)
    assert h100["tokens_per_second"] > 5 * l4["tokens_per_second"]


def test_each_gpu_has_its_own_price_or_all_have_one(config):
    job = strop.Job(config, steps=10)
    for price, each in [([0.5, 3], [0.5, 3]), (0.8, [0.8, 0.8]), ([0, 1], [0, 1])]:
        rows = strop.plan(job, gpu=["l4", "h100"], price=price)["rows"]
        assert [row["price"] for row in rows] == each
        assert [3600 * row["cost"] / row["seconds"] for row in rows] == pytest.approx(each)
    assert strop.plan(job, gpu="l4", price=None)["cost"] is None


def test_the_model_may_follow_the_prices(config, capsys):
    assert main(["plan", "--gpu", "l4", "a40", "--price", "0.8", "1", config, "--steps", "1", "--json"]) == 0
    assert [row["price"] for row in json.loads(capsys.readouterr().out)["rows"]] == [0.8, 1]


@pytest.mark.parametrize(
    ("written", "gpus", "prices"),
    [("[1, 2]", [], [1, 2]), ("[1, 2]", ["--gpu", "a40", "h100"], [None, None]), ("3", ["--gpu", "a40"], [3])],
)
def test_a_files_prices_stay_with_its_gpus(config, tmp_path, capsys, written, gpus, prices):
    (tmp_path / "job.yaml").write_text(f"steps: 1\ngpu: [l4, a100]\nprice: {written}")
    assert main(["plan", config, "--config", str(tmp_path / "job.yaml"), "--json", *gpus]) == 0
    assert [row["price"] for row in json.loads(capsys.readouterr().out)["rows"]] == prices


def test_several_gpus_make_a_table(config, capsys):
    assert main(["plan", config, "--gpu", "t4", "l40s", "--price", "0.2", "1.5", "--tokens", "1e9"]) == 0
    heads, t4, l40s, _, cure, plan, *_ = capsys.readouterr().out.splitlines()[2:]
    t4, l40s = (dict(zip(re.split(r"  +", heads), line.split(), strict=True)) for line in (t4, l40s))
    assert (t4["fits"], t4["price"], t4["cost"]) == ("no", "0.20", "-")
    assert float(t4["least GiB"]) > float(t4["has GiB"])
    assert l40s["cost"] == f"{strop.plan(strop.Job(config), gpu='l40s', price=1.5, tokens=1e9)['cost']:,.2f}"
    assert cure.startswith("T4") and "would fit with --weights nf4" in cure
    assert plan.startswith("L40S") and "--micro-batch" in plan


def test_every_gpu_that_can_be_named_has_a_sheet(config):
    rows = strop.plan(strop.Job(config, weights="nf4", seq_len=128, batch=1), gpu=get_args(Gpu))["rows"]
    assert [row["card"].lower() for row in rows if row["fits"]] == list(get_args(Gpu))


@pytest.mark.parametrize(
    ("options", "pins"),
    [
        ({}, {}),
        ({"weights": "nf4", "seq_len": 8192}, {}),
        ({}, {"recompute": "none"}),
        ({"method": "full"}, {"gpus": 4}),
        ({"objective": "grpo", "reward": "match", "batch": 2}, {}),
    ],
)
def test_the_job_fits_in_its_least_memory_and_not_in_less(config, options, pins):
    def planned(mib=None):
        return strop.plan(strop.Job(config, **options), plan=strop.Plan(memory=mib and f"{mib}MiB", **pins), gpu="h100")

    least = planned()["least_bytes"] // 2**20
    assert planned(least + 1)["fits"]
    assert not planned(least - 1)["fits"]


def test_the_least_memory_is_printed_as_enough(config, capsys):
    main(["plan", config, "--gpu", "h100"])
    least = re.search(r"least +([\d.]+) GiB", capsys.readouterr().out)[1]
    assert strop.plan(strop.Job(config), plan=strop.Plan(memory=f"{least}GiB"), gpu="h100")["fits"]


def test_the_weight_format_is_named(config, capsys):
    assert main(["plan", config, "--gpu", "l4", "--weights", "nf4"]) == 0
    assert "plan    nf4 weights, bf16 arithmetic, --micro-batch" in capsys.readouterr().out
    quantised = {
        "quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    }
    Path(config).write_text(json.dumps(json.loads(Path(config).read_text()) | quantised))
    assert strop.plan(strop.Job(config), gpu="l4")["weights"] == "nf4"


def test_a_job_that_does_not_fit_gets_a_cure_and_no_time(config, capsys):
    assert main(["plan", config, "--gpu", "4090", "--memory", "8GiB", "--steps", "10"]) == 0
    text = capsys.readouterr().out
    assert "4090: does not fit (an estimate from its data sheet)" in text
    assert "it would fit with --weights nf4, or --gpus 4\n" in text
    assert "tokens/s" not in text


def test_data_gives_the_real_lengths_and_measuring_real_steps(tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text("".join(json.dumps({"prompt": "Say", "completion": "a" * n}) + "\n" for n in range(1, 9)))
    job = strop.Job(tiny.checkpoint(tmp_path / "model"), data, batch=4, epochs=3)
    result = strop.plan(job, measure=True)
    assert result["tokens"] == 3 * strop.data(job)["tokens"]
    assert result["basis"] == "steps"
    assert result["seconds"] == pytest.approx(result["start_seconds"] + result["tokens"] / result["tokens_per_second"])


@pytest.mark.parametrize(("steady", "seconds"), [(10, 10.5), (1000, 1003)])
def test_what_only_a_machines_first_process_pays_is_left_out_where_it_matters(tmp_path, monkeypatch, steady, seconds):
    once = iter([3, 0.5])

    def trial(task):
        parts = {"start": 0, "steps": steady + (one_off := next(once))}
        rest = {"plan": {}, "peak_bytes": 1, "tokens_per_second": 1, "import_seconds": 0}
        return rest | {"seconds_by_part": parts, "one_off_seconds": one_off}

    monkeypatch.setattr("strop.benchmark.measure.run_one", trial)
    job = strop.Job(tiny.checkpoint(tmp_path / "model"), seq_len=16, steps=5)
    assert strop.plan(job, measure=True)["seconds"] == seconds


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu", "v100"], "t4 or l4"),
        (["--gpu", "t4", "--measure"], "Give one"),
        (["--price", "1"], "--tokens"),
        (["--gpu", "t4", "l4", "h100", "--price", "1", "2"], "one for each --gpu"),
    ],
)
def test_mistakes(config, capsys, flags, message):
    assert main(["plan", config, *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["table", "array", "endless"])
def test_rows_from_python_are_planned_as_a_list_of_them_is(small_job, kind):
    rows = [{"prompt": f"Question {n}", "completion": "An answer"} for n in range(6)]
    make = {"table": pytest.importorskip("pandas").DataFrame, "array": np.array, "endless": cycle}[kind]
    jobs = (strop.Job(small_job.model, data, max_rows=6, seq_len=64) for data in (rows, make(rows)))
    listed, other = (strop.plan(job, gpu="l4") for job in jobs)
    assert other == listed
    with pytest.raises(strop.UserError, match="both say what to measure"):
        strop.Job(small_job.model, rows, holdout=0.5, eval_data=make(rows))
