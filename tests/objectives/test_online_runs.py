"""Runs that sample, from their first step to their last."""

import json
import logging
import re
from dataclasses import replace
from pathlib import Path
from unittest import mock

import answering
import jobs
import pytest
import tiny
import torch
from safetensors.torch import load_file

import strop
from strop import Job, Plan, UserError
from strop.cli.main import main
from strop.generation.generator import Generator
from strop.planning.planner import Planner
from strop.runs.folder import weights_in
from strop.training.micro_batches import MicroBatchRunner


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return answering.job(tmp_path_factory.mktemp("grpo"), holdout=0.3, save_every=2)


@pytest.fixture(scope="module")
def distilling(job, tmp_path_factory):
    teacher = tiny.checkpoint(tmp_path_factory.mktemp("teacher"), "qwen3", initializer_range=0.02)
    return replace(job, objective="gkd", reward=(), samples=None, teacher=teacher, lr=0.003)


@pytest.fixture(scope="module")
def run(job, tmp_path_factory):
    strop.train(job, folder := tmp_path_factory.mktemp("run"))
    return folder


@pytest.mark.parametrize("options", [{}, {"weights": "nf4"}, {"method": "full", "lr": 0.002, "rank": 16}], ids=str)
def test_it_learns_and_sampling_follows_what_it_has_learned(job, tmp_path, options):
    job = replace(job, steps=40, samples=8, temperature=0.8, schedule="constant", save_every=None, **options)
    summary = strop.train(job, tmp_path)
    assert summary["eval_reward_before"] < 0.7 and summary["eval_reward"] > 0.9
    assert max(line.get("logprob_gap", 0) for line in jobs.metrics(tmp_path)) < 1e-4


def test_gkd_lowers_the_held_out_kl(distilling, tmp_path):
    summary = strop.train(replace(distilling, steps=12, samples=4), tmp_path)
    assert summary["eval_loss"] < 0.9 * summary["eval_loss_before"] and summary["eval_reward"] is None


@pytest.mark.cpu
@pytest.mark.parametrize("options", [{"dropout": 0.1, "beta": 0.1}, {"method": "full", "beta": 0.1}, None], ids=str)
def test_a_run_that_is_killed_resumes_bit_for_bit(job, distilling, tmp_path, options):
    job, run = replace(job, **options) if options else distilling, tmp_path / "run"
    strop.train(job, whole := tmp_path / "whole")
    with jobs.during_step(4, mock.Mock(side_effect=SystemExit)), pytest.raises(SystemExit):  # past a checkpoint
        strop.train(job, run)
    with open(run / "rollouts.jsonl", "a") as file:
        file.write('{"format": 1, "ste')
    strop.train(job, run, resume=True)
    assert jobs.metrics(run) == jobs.metrics(whole) and answering.stored(run) == answering.stored(whole)
    ours, theirs = (load_file(weights_in(each)) for each in (run, whole))
    assert all(torch.equal(ours[key], theirs[key]) for key in theirs)


def test_the_cache_can_take_turns_with_the_activations(job, run, tmp_path):
    held, generators, new, step = [], [], Generator.__init__, MicroBatchRunner.__call__

    def made(self, *arguments, **options):
        new(self, *arguments, **options)
        generators.append(self)

    with (
        mock.patch.object(Planner, "keeps_cache", return_value=False),
        mock.patch.object(Generator, "__init__", made),
        mock.patch.object(MicroBatchRunner, "__call__", lambda *x: held.append(generators[0]._runner) or step(*x)),
    ):
        strop.train(job, tmp_path)
    assert held and not any(held)
    assert jobs.metrics(tmp_path) == [pytest.approx(line, abs=1e-4) for line in jobs.metrics(run)]


def test_if_memory_runs_out_the_cache_goes_before_the_plan_changes(job, run, tmp_path, caplog):
    failures, step = [torch.OutOfMemoryError()], MicroBatchRunner.__call__

    def failing(*arguments):
        if failures:
            raise failures.pop()
        return step(*arguments)

    with mock.patch.object(MicroBatchRunner, "__call__", failing):
        strop.train(job, tmp_path)
    assert not failures and not caplog.records
    assert jobs.metrics(tmp_path) == [pytest.approx(line, abs=1e-4) for line in jobs.metrics(run)]


@pytest.mark.cpu  # on a GPU, sharing does not pay for so small a model
def test_each_prompt_is_trained_once(run):
    summary = json.loads((run / "summary.json").read_text())
    assert 0 < summary["computed_tokens"] < 0.5 * summary["tokens"]


def test_the_answers_are_kept_and_reported_as_text(job, run, tmp_path):
    lines, first = answering.stored(run), jobs.metrics(run)[0]
    rewards = [answer["reward"] for line in lines if line["step"] == 1 for answer in line["answers"]]
    assert len(rewards) == 12
    assert first["reward"] == first["rewards/low"] == pytest.approx(sum(rewards) / 12)
    rows = [{line["row"] for line in lines if line["held_out"] == held} for held in (False, True)]
    assert list(map(len, rows)) == [8, 3] and not rows[0] & rows[1]

    strop.train(replace(job, data=[{"prompt": "<script>"}], holdout=0.0, steps=1), tmp_path / "other")
    strop.report([run, tmp_path / "other"], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(words in page for words in ("Reward: low", "Held-out reward", "step 6, rows.jsonl", "&lt;script&gt;"))
    assert "<script>" not in page and "Held-out loss" not in page


@pytest.mark.parametrize("options", [{}, {"loss_on": "all"}, {"add_tokens": ["<|end|>"]}])
def test_eval_scores_the_prompts_that_the_run_held_out(run, job, caplog, options):
    seen = set()
    asked = Job(run, job.data, holdout=0.3, **options)
    strop.eval(asked, metric=lambda prompts: seen.update(prompts) or [0], max_tokens=1)
    assert seen == {line["prompt"][0]["content"] for line in answering.stored(run) if line["held_out"]}
    assert not caplog.records


def test_a_job_file_runs_no_code_unasked(job, run, tmp_path, capsys):
    (tmp_path / "r.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n{answering.LOW}")
    saved = (run / "job.yaml").read_text()
    assert "run_code" not in saved and job.reward[0] in saved
    command = ["train", "--config", str(tmp_path / "job.yaml"), "--steps", "1", "--out", str(tmp_path / "out")]
    for text, words in [
        (saved.replace(job.reward[0], f"{tmp_path}/r.py:low"), "reward names code to run"),
        (saved.replace(job.reward[0], "json") + f"tools: {tmp_path}/r.py\n", "tools names code to run"),
        (saved.replace(job.reward[0], "code"), "Allow it with --run-code"),
        (saved.replace(job.reward[0], "code") + "run_code: true\n", "only the command line can allow"),
    ]:
        (tmp_path / "job.yaml").write_text(text)
        assert main(command) == 2 and words in capsys.readouterr().err and not (tmp_path / "ran").exists()
    (tmp_path / "job.yaml").write_text(saved.replace(job.reward[0], f"{tmp_path}/r.py:low"))
    assert main([*command, "--run-code"]) == 0 and (tmp_path / "ran").exists()
    assert "held-out reward: " in capsys.readouterr().out

    (tmp_path / "ran").unlink()
    (tmp_path / "r.py").write_text((tmp_path / "r.py").read_text() + "\n")
    strop.train(
        Job(tmp_path / "out", job.data, objective="grpo", reward="json", steps=1, max_tokens=2), tmp_path / "on"
    )
    assert not (tmp_path / "ran").exists()
    assert str(tmp_path) not in (tmp_path / "out/run.json").read_text() + (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("sweep: ['tools=t.py:f']", "sweep names code to run"),
        ("sweep: ['rank:reward=2:r.py']", "sweep names code to run"),
        ("engine: ['strop:run-code=on']", "only the command line can allow"),
    ],
)
def test_nor_does_a_file_that_varies_options(tmp_path, capsys, line, words):
    (tmp_path / "job.yaml").write_text(line)
    assert main(["bench", "model", "--config", str(tmp_path / "job.yaml")]) == 2 and words in capsys.readouterr().err


def test_predict_takes_the_runs_job_file_and_its_kind_of_data(run, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Q", "question": "kept", "answer": "1"}))
    command = ["--config", str(run / "job.yaml"), str(run), str(rows)]
    assert main(["predict", *command, "--out", str(tmp_path / "out.jsonl")]) == 0
    assert main(["eval", *command, "--task", "match"]) == 0


def test_a_generator_that_runs_out_of_memory_stops_the_run_after_a_save(job, tmp_path, monkeypatch):
    generate, calls = Generator.__call__, iter(range(2))

    def scarce(*arguments):
        if next(calls, None) is None:
            raise torch.OutOfMemoryError
        return generate(*arguments)

    monkeypatch.setattr(Generator, "__call__", scarce)
    with pytest.raises(strop.RunError, match="ran out of memory while sampling"):
        strop.train(job, tmp_path)
    assert jobs.checkpoints(tmp_path) == ["step-000001"]


def test_a_student_samples_no_token_that_its_teacher_lacks(distilling, tmp_path):
    student = tiny.checkpoint(tmp_path / "student", vocab_size=1024, initializer_range=0.02)
    assert strop.train(replace(distilling, model=student, steps=1), tmp_path / "run")["loss"] > 0


def test_a_reward_that_fails_stops_the_run_after_a_save_and_the_mended_run_resumes(job, run, tmp_path):
    broken = "def low(completion_ids, trainer_state, answer, **kwargs):\n    assert trainer_state.global_step < 3\n"
    (tmp_path / "rewards.py").write_text(broken + answering.LOW.partition("\n")[2])
    job = replace(job, reward=f"{tmp_path}/rewards.py:low")
    with pytest.raises(strop.RunError, match=r"rows.jsonl, line \d+: --reward low raised AssertionError.*--resume"):
        strop.train(job, tmp_path / "run")
    assert jobs.checkpoints(tmp_path / "run")[-1] == "step-000003"
    (tmp_path / "rewards.py").write_text(answering.LOW)
    strop.train(job, tmp_path / "run", resume=True)
    assert jobs.metrics(tmp_path / "run") == [pytest.approx(line, abs=1e-4) for line in jobs.metrics(run)]


def test_a_run_with_no_signal_says_so(job, tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "strop"):
        summary = strop.train(replace(job, reward="json", steps=11, max_tokens=1, save_every=None), tmp_path)
    assert [record.message[:32] for record in caplog.records] == ["In 10 steps, no prompt's answers"]
    assert summary["computed_tokens"] == 0


def test_another_teacher_is_not_resumed_with_and_another_vocabulary_is_refused(distilling, tmp_path):
    jobs.stopped(distilling, tmp_path / "run", 2)
    other = tiny.checkpoint(tmp_path / "other")
    with pytest.raises(UserError, match="the teacher has other weights"):
        strop.train(replace(distilling, teacher=other), tmp_path / "run", resume=True)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["more"])
    tokenizer.save_pretrained(other)
    with pytest.raises(UserError, match="different vocabularies: only one has 'more' as token 258"):
        strop.train(replace(distilling, teacher=other), tmp_path / "new")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"reward": ()}, "needs a --reward"),
        ({"reward": "mach"}, "Did you mean match?"),
        ({"reward_weights": (1, 2)}, "one for each --reward"),
        ({"samples": 1}, "--samples 2 or more"),
        ({"max_tokens": 64}, "must hold a prompt"),
        ({"temperature": 0}, "--temperature cannot be 0"),
        ({"teacher": "other"}, "has no --teacher, which is for gkd"),
        ({"objective": "sft"}, "--objective sft has no"),
        ({"objective": "gkd", "reward": ()}, "needs a --teacher"),
        ({"reward": "match", "data": [{"prompt": "Q"}] * 2, "holdout": 0}, "row 1 has no answer to match"),
        ({"reward": "code", "run_code": True}, "has no test that could fail"),
        ({"seq_len": 8}, "all other prompts fill --seq-len 8"),
    ],
)
def test_mistakes_are_refused_before_the_weights_load(job, tmp_path, options, words):
    with mock.patch("strop.training.run.Trainer", None), pytest.raises(UserError, match=re.escape(words)):
        strop.train(replace(job, **options), tmp_path / "run")


def test_what_cannot_go_to_several_gpus_is_refused(job, tmp_path):
    with pytest.raises(UserError, match="--reward lambda cannot be imported"):
        strop.train(replace(job, reward=lambda completions: [0]), tmp_path, plan=Plan(gpus=2))
    with pytest.raises(UserError, match="Leave --shard out"):
        strop.plan(job, plan=Plan(gpus=2, shard=True), gpu=("h100",))


def test_the_plan_counts_the_cache_the_teacher_and_sampling(shared):
    def planned(memory=None, shape="qwen3_8b", **options):
        job = Job(shared / f"shapes/{shape}.json", **{"objective": "grpo", "max_tokens": 1024, "batch": 1} | options)
        return strop.plan(job, plan=Plan(memory=memory), gpu=("h100",))

    roomy, lean = planned(), planned("16GiB", weights="nf4")
    assert roomy["bytes_by_part"]["cache"] > 8 * 2048 * 36 * 2 * 8 * 128 * 2  # rows, tokens, layers, keys and values
    assert lean["fits"] and sum(lean["bytes_by_part"].values()) <= 16 * 2**30
    assert (large := planned(batch=32))["fits"] and sum(large["bytes_by_part"].values()) > 70 * 2**30
    assert planned(max_tokens=256)["tokens_per_second"] > 2 * roomy["tokens_per_second"]
    taught = planned(shape="qwen3_1_7b", objective="gkd", teacher=shared / "shapes/qwen3_8b.json")
    assert taught["bytes_by_part"]["teacher"] > 16e9
    assert planned(shape="qwen3_1_7b", method="full", beta=0.1)["bytes_by_part"]["reference"] > 3.4e9


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{"lr": 0.003}, {"weights": "nf4", "lr": 0.003}, {"method": "full", "lr": 2e-4}], ids=str
)
def test_on_a_gpu_it_learns_in_bf16_with_graphs(job, tmp_path, options):
    sizes = {"hidden_size": 512, "head_dim": 128, "initializer_range": 0.03}
    model = tiny.checkpoint(tmp_path / "model", "qwen3", torch.bfloat16, **sizes)
    job = replace(job, model=model, dtype="bf16", steps=25, samples=16, rank=16, save_every=None, **options)
    with mock.patch("torch.cuda.CUDAGraph.replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay) as replay:
        summary = strop.train(job, tmp_path / "run")
    assert summary["eval_reward_before"] < 0.7 and summary["eval_reward"] > 0.9 and replay.call_count > 100
    assert max(line.get("logprob_gap", 0) for line in jobs.metrics(tmp_path / "run")) < 0.03


@pytest.mark.slow
def test_on_real_weights_the_example_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    assert main(["train", "--config", "examples/ferry_grpo.yaml", "--out", str(tmp_path)]) == 0
    summary = json.loads((tmp_path / "summary.json").read_bytes())
    print(summary)
    assert summary["eval_reward_before"] < 0.3 and summary["eval_reward"] > 0.8


@pytest.mark.slow
def test_on_real_weights_gkd_lowers_the_held_out_kl(tmp_path):
    student, teacher = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
    prompts = Path(__file__).parents[2] / "examples/ferry_questions.jsonl"
    job = Job(student, prompts, objective="gkd", teacher=teacher, max_tokens=16, batch=8, lr=1e-3, holdout=0.25)
    summary = strop.train(job, tmp_path)
    print(summary)
    assert summary["eval_loss"] < 0.8 * summary["eval_loss_before"]
