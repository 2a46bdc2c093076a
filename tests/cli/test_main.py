import json
import logging
import os
import subprocess
import sys

import pytest

import strop
from strop.cli import main as entry
from strop.cli.command import Command, parse
from strop.cli.train import COMMAND
from strop.job.errors import Interrupted


def parsed(*arguments):
    (where, _, job, plan), _ = parse(COMMAND, arguments)
    return where, job, plan


def test_flags_files_and_python_spell_the_same_job(tmp_path):
    job = strop.Job("m", ("a.jsonl", "b.csv"), lr=1e-3, betas=(0.8, 0.9), skip_bad_rows=True)
    flags = ["m", "--lr", "1e-3", "a.jsonl", "b.csv", "--betas", "0.8", "0.9", "--skip-bad-rows", "--recompute=2"]
    path = tmp_path / "job.yaml"
    path.write_text("model: m\ndata: [a.jsonl, b.csv]\nlr: 1e-3\nbetas: [.8, .9]\nskip-bad-rows: yes\nrecompute: 2")
    assert parsed(*flags)[1:] == parsed("--config", str(path))[1:] == (job, strop.Plan(recompute=2))


def test_flags_win_over_the_file_and_over_its_other_way_to_say_it(tmp_path):
    (path := tmp_path / "job.yaml").write_text("model: m\nrank: 4\nepochs: 2\nholdout: 0.1\nout: there\neager: true")
    where, job, plan = parsed("n", "--config", str(path), "--steps", "3", "--eval-data", "e.jsonl", "--no-eager")
    assert job == strop.Job("n", rank=4, steps=3, eval_data="e.jsonl")
    assert (where.out, plan.eager) == ("there", False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "unknown command trian. Did you mean train?"),
        (["train"], "MODEL is missing. See `strop train --help`."),
        (["train", "m", "--lr"], "argument --lr: expected one argument. See `strop train --help`."),
        (["push", "a", "b", "\x1b[2J"], "unknown argument \\x1b[2J. See `strop push --help`."),
    ],
)
def test_mistakes(arguments, message, capsys):
    assert entry.main(arguments) == 2
    assert capsys.readouterr() == ("", f"strop: {message}\n")


def running(monkeypatch, run):
    monkeypatch.setattr(entry, "_command", lambda name: Command(name, "", {}, (), run, print))


@pytest.mark.parametrize(
    ("error", "status"),
    [(strop.UserError("x"), 2), (strop.RunError("x"), 1), (KeyboardInterrupt("x"), 130), (Interrupted("x", 15), 143)],
)
def test_statuses(monkeypatch, capsys, error, status):
    def run():
        raise error

    running(monkeypatch, run)
    assert entry.main(["train"]) == status
    assert capsys.readouterr().err == "strop: x\n"


def test_json_is_alone_on_standard_output(monkeypatch, capsys):
    def run():
        print("chatter")
        logging.getLogger("strop").warning("mind %s", "this")
        return {"steps": 1}

    running(monkeypatch, run)
    for _ in range(2):
        assert entry.main(["train", "--json"]) == 0
        out, err = capsys.readouterr()
        assert (json.loads(out), err) == ({"format": 1, "steps": 1}, "chatter\nwarning: mind this\n")


def test_help_lists_every_command_and_imports_nothing_slow():
    code = """
import contextlib, sys, strop
from strop.cli.main import main
main(["--help"])
for name in strop._COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
print(sorted(sys.modules.keys() & {"torch", "numpy", "transformers", "huggingface_hub", "rich"}))
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    out = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=environment, check=True
    ).stdout
    assert out.endswith("\n[]\n")
    for name in strop._COMMANDS:
        assert f"\n  {name} " in out
        assert f"usage: strop {name} " in out
