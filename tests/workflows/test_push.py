import json
import shutil
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import jobs
import pytest
import standin
import yaml

import strop
from strop.cli.main import main


@pytest.fixture(scope="module")
def run(small_job, tmp_path_factory):
    return Path(strop.train(replace(small_job, save_every=4), tmp_path_factory.mktemp("pushed"))["out"])


def test_a_push_is_private_and_holds_no_data_or_paths(run, hub, tmp_path, tmp_path_factory, capsys):
    folder = Path(shutil.copytree(run, tmp_path / "run"))
    jobs.write_rows(folder / "notes.jsonl")
    assert main(["push", str(folder), "mine"]) == 0
    assert capsys.readouterr().out == "pushed 11 files to me/mine\n"
    repository = hub.repositories["me/mine"]
    _, files = repository.commits
    assert repository.private
    assert files.keys() == {path.name for path in run.iterdir()} - {"checkpoints"}
    assert files["adapter_model.safetensors"] == (run / "adapter_model.safetensors").read_bytes()
    for private in (tmp_path_factory.getbasetemp().name, "rows.jsonl", "It is very"):
        assert [name for name, content in files.items() if private.encode() in content] == []
    assert f"| Held-out loss after | {jobs.metrics(run)[-1]['eval_loss']:.4f} |" in files["README.md"].decode()


def test_publishing_is_asked_for(run, hub):
    strop.push(run, "me/open", public=True)
    assert not hub.repositories["me/open"].private
    with pytest.raises(strop.UserError, match="me/open is public"):
        strop.push(run, "me/open")
    with pytest.raises(strop.UserError, match="holds no run"):
        strop.push(run.parent, "me/other")


@pytest.mark.parametrize("stage", ["/blobs/", "/commit/"])
def test_a_failure_midway_changes_nothing_and_can_be_tried_again(run, hub, capsys, stage):
    hub.fails = lambda method, path: stage in path
    assert main(["push", str(run), "me/mine"]) == 1
    assert "The push to me/mine failed" in capsys.readouterr().err
    assert hub.repositories["me/mine"].commits == [{}]
    hub.fails = lambda method, path: False
    assert strop.push(run, "me/mine")["files"] == list(hub.repositories["me/mine"].commits[1])


def test_training_outlives_failed_pushes(small_job, hub, tmp_path, capsys):
    hub.fails = lambda method, path: "/commit/" in path
    command = [*jobs.arguments(replace(small_job, save_every=4), tmp_path / "run"), "--push", "me/mine", "--resume"]
    assert main(command) == 1
    assert "Training goes on, and the next save tries again" in capsys.readouterr().err
    assert len(jobs.metrics(tmp_path / "run")) == 8
    hub.fails = lambda method, path: False
    assert main(command) == 0
    assert "summary.json" in hub.repositories["me/mine"].commits[-1]


def test_a_run_goes_on_from_the_hub_after_its_machine_has_vanished(small_job, run, hub, tmp_path):
    base = {path.name: path.read_bytes() for path in Path(small_job.model).iterdir()}
    hub.repositories["them/base"] = standin.Repository(private=False, commits=[base])
    job = replace(small_job, model="them/base", push="me/mine", save_every=4)
    shutil.rmtree(jobs.stopped(job, tmp_path / "gone", 5))
    assert hub.requests.count(("GET", "/api/models/them/base/revision/main")) == 1
    commits = hub.repositories["me/mine"].commits
    assert "checkpoints/step-000004/tally.json" in commits[1]
    assert "checkpoints/step-000005/tally.json" in commits[-1]

    huggingface_hub.snapshot_download("me/mine", local_dir=tmp_path / "again")
    summary = strop.train(job, tmp_path / "again", resume=True)
    assert summary["loss"] == pytest.approx(jobs.metrics(run)[-1]["loss"], abs=1e-5)
    assert len(jobs.metrics(tmp_path / "again")) == 8
    assert not [name for name in commits[-1] if name.startswith("checkpoints")]
    assert json.loads(commits[-1]["adapter_config.json"])["base_model_name_or_path"] == "them/base"
    assert yaml.safe_load(commits[-1]["README.md"].split(b"---")[1])["base_model"] == "them/base"
    further = strop.train(replace(small_job, model="me/mine", steps=1), tmp_path / "further")
    assert further["eval_loss_before"] == pytest.approx(summary["eval_loss"], abs=1e-5)
