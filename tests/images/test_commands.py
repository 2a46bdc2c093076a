"""Each command, on data with images."""

import json
import threading
from dataclasses import replace
from unittest import mock

import jobs
import peft
import pytest
import reference
import seeing
import torch
import transformers
from seeing import answer, picture, user

import strop
from strop import Job, Plan, UserError
from strop.cli.main import main
from strop.images.processor import Processor
from strop.models.tower import Tower
from strop.planning.speed import micro_batches

NAMES = ["red", "green", "blue"]
SIZES = [(20, 12), (12, 12), (8, 24), (40, 40)]
PHOTOS = [(picture(2 ** (n % 3) + 8 * n, *SIZES[n % 4]), NAMES[n % 3]) for n in range(9)]
OPTIONS = {"rank": 8, "batch": 3, "lr": 1e-2, "seq_len": 200, "dtype": "fp32"}


@pytest.fixture
def rows(tmp_path):
    """The path of a file of them."""
    (tmp_path / "data").mkdir()
    for index, (image, _) in enumerate(PHOTOS):
        image.save(tmp_path / f"data/{index}.png")
    listed = [{"image": f"{n}.png", "question": "Colour?", "answer": name} for n, (_, name) in enumerate(PHOTOS)]
    return jobs.write_rows(tmp_path / "data/rows.jsonl", listed)


def answers(name, model, **pixels):
    found = (seeing.greedy(name, model, [user(image, "Colour?")], **pixels) for image, _ in PHOTOS)
    return [seeing.text_of(name, each) for each in found]


def predictions(model, rows):
    return [row["prediction"] for row in strop.predict(Job(model, rows), max_tokens=8)]


@pytest.mark.parametrize(
    ("name", "targets"), [("idefics3", "all"), ("qwen3_5", "all,projector,tower"), ("llava", "all,projector")]
)
def test_a_run_learns_from_images_and_answers_alike_everywhere(model_of, rows, tmp_path, name, targets):
    job, run = Job(model_of(name), rows, targets=targets, steps=45, **OPTIONS), tmp_path / "run"
    strop.train(job, run)
    ours = predictions(run, rows)
    assert ours == [label for _, label in PHOTOS]
    assert answers(name, peft.PeftModel.from_pretrained(seeing.whole_model(job.model), run)) == ours
    check = strop.export(run, "merged", tmp_path / "merged")["check"]
    assert (check["samples"], check["kl"] < 1e-6 < 0.1 < check["kl_without_adapter"]) == ("the run's data", True)
    assert answers(name, seeing.whole_model(tmp_path / "merged")) == ours
    result = strop.eval(Job(run, rows), task="match", max_tokens=8)
    assert [(row["model"], row["base"]) for row in result["rows"] if row["metric"] == "accuracy"] == [(1, 0)]
    assert result["loss"] < 0.2 * result["rows"][0]["base"]
    assert strop.chat(run, "Colour?", image=PHOTOS[1][0])["answer"] == "green"
    assert strop.load(run).generate([[user(PHOTOS[2][0], "Colour?")]]) == ["blue"]
    more = strop.train(Job(run, rows, steps=1, lr=0), tmp_path / "more")
    assert more["loss"] < 0.2 * result["rows"][0]["base"]
    assert jobs.adapter(tmp_path / "more").keys() == jobs.adapter(run).keys()


@pytest.mark.parametrize(("name", "bound"), [("qwen3_5", 6), ("gemma4", 140), ("idefics3", 4)])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_run_and_its_export_keep_image_tokens(model_of, rows, tmp_path, name, bound, method):
    job = Job(model_of(name), rows, steps=1, image_tokens=bound, method=method, dtype="fp32")
    trained, model = strop.data(job)["rows"], strop.train(job, tmp_path / "run")["out"]
    assert strop.data(Job(model, rows))["rows"] == trained != strop.data(replace(job, image_tokens=None))["rows"]
    if method == "lora":
        model = strop.export(model, "merged", tmp_path / "merged")["out"]
    assert strop.data(Job(model, rows))["rows"] == trained
    loaded = transformers.models.auto.image_processing_auto.AutoImageProcessor.from_pretrained(model, backend="pil")
    own = {key: loaded.to_dict()[key] for key in ["max_soft_tokens" if name == "gemma4" else "size"]}
    whole = seeing.inputs(name, [user(PHOTOS[0][0], "Colour?"), answer("red")], **own)
    assert whole["input_ids"][0].tolist() == trained[0]["input_ids"]


def test_a_resumed_run_is_the_same_and_notices_a_changed_image(model_of, rows, tmp_path):
    job = Job(model_of("qwen3_5"), rows, steps=5, targets="all,projector", dropout=0.1, holdout=0.2, **OPTIONS)
    strop.train(replace(job, eval_every=2), tmp_path / "whole")
    assert "<|image_pad|>[x" in (tmp_path / "whole/rollouts.jsonl").read_text()
    run = jobs.stopped(job, tmp_path / "run", 2)
    picture(99, *SIZES[0]).save(rows.parent / "0.png")
    with pytest.raises(UserError, match=r"the data gives other tokens \(its rows, images"):
        strop.train(job, run, resume=True)
    PHOTOS[0][0].save(rows.parent / "0.png")
    moved = rows.parent.rename(tmp_path / "moved") / rows.name
    strop.train(replace(job, data=moved), run, resume=True)
    reference.assert_close(jobs.adapter(run), jobs.adapter(tmp_path / "whole"), 1e-5)


@pytest.mark.parametrize(("cache", "calls"), [(2**30, 9), (0, 18)])
def test_images_are_decoded_ahead_by_threads_and_once_if_the_cache_holds_them(
    model_of, rows, tmp_path, monkeypatch, cache, calls
):
    monkeypatch.setattr("strop.models.tower._CACHE_BYTES", cache)
    inputs, call, threads, late = Processor.inputs, Tower.__call__, [], []

    def counted(self, images):
        threads.append(threading.current_thread().name)
        return inputs(self, images)

    def called(self, segments):
        wanted = {image for each in segments for image in each.images} - self._cache.keys()
        late.extend(image for image in wanted if (image,) not in earlier)
        earlier.update(self.decoding._queue.keys() - {(image,) for image in wanted})
        return call(self, segments)

    earlier = set()
    monkeypatch.setattr(Processor, "inputs", counted)
    monkeypatch.setattr(Tower, "__call__", called)
    monkeypatch.setattr("strop.training.loop._check_update", lambda *_, **__: None)
    summary = strop.train(Job(model_of("idefics3"), rows, epochs=2, **OPTIONS), tmp_path / "run")
    assert (len(threads), {name.partition("_")[0] for name in threads}) == (calls, {"images"})
    assert len(late) == 3  # those of the first step
    assert 0 < summary["decoding_wait_seconds"] < summary["seconds"]


@pytest.mark.parametrize(
    "options", [{"weights": "nf4"}, {"weights": "fp8"}, {"method": "dora"}, {"add_tokens": "<|a|>"}]
)
def test_other_weights_and_new_tokens_take_images_too(model_of, tmp_path, options):
    job = Job(model_of("gemma4"), seeing.ROWS, eval_data=seeing.ROWS, steps=2, **OPTIONS | options)
    summary = strop.train(job, tmp_path / "run")
    strop.export(tmp_path / "run", "merged", tmp_path / "merged")
    truth, _ = seeing.backward("gemma4", seeing.whole_model(tmp_path / "merged"))
    assert summary["eval_loss"] == pytest.approx(truth, abs=1e-4)


def test_quantize_measures_on_the_images(model_of, rows):
    jobs = (Job(model_of("qwen3_5"), rows, columns=columns) for columns in ((), "images=none"))
    with_images, without = (strop.quantize(job, ["nf4"])["rows"][0]["kl"] for job in jobs)
    assert 0 < with_images != without


def test_a_mixture_of_experts_takes_images_and_its_export_is_checked_on_them(rows, tmp_path):
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    job = Job(seeing.checkpoint(tmp_path / "model", "gemma4-two-way", **experts), rows, steps=3, **OPTIONS)
    strop.train(job, tmp_path / "run")
    check = strop.export(tmp_path / "run", "merged", tmp_path / "merged")["check"]
    assert check["kl"] < 1e-6 < 0.01 < check["kl_without_adapter"]


@pytest.mark.parametrize("name", ["qwen3_5", "llava"])
def test_grpo_samples_and_learns_on_the_same_images(model_of, rows, tmp_path, name):
    prompts = []

    def odd(completion_ids, **columns):
        prompts.extend(columns["prompts"])
        return [float(ids[0] % 2) for ids in completion_ids]

    options = OPTIONS | {"objective": "grpo", "reward": odd, "samples": 8, "max_tokens": 24, "holdout": 0.2, "steps": 2}
    strop.train(job := Job(model_of(name), rows, **options), tmp_path / "run")
    assert all(line["logprob_gap"] < 1e-4 and line["grad_norm"] for line in jobs.metrics(tmp_path / "run"))
    assert prompts[0][0]["content"][0]["image"].startswith(str(rows.parent))
    assert str(tmp_path) not in (tmp_path / "run/rollouts.jsonl").read_text()
    held_out = strop.eval(Job(tmp_path / "run", rows, holdout=job.holdout), task="match", max_tokens=4)
    assert held_out["problems"] == 2
    strop.report([tmp_path / "run"], tmp_path / "report.html")


def test_a_teacher_sees_the_images_or_is_refused(model_of, rows, tmp_path):
    job = Job(model_of("qwen3_5"), rows, objective="gkd", teacher=model_of("qwen3_5"), max_tokens=4, steps=1, **OPTIONS)
    assert strop.train(job, tmp_path / "run")["loss"] == pytest.approx(0, abs=1e-5)
    with pytest.raises(UserError, match="does not take images as"):
        strop.train(replace(job, teacher=model_of("idefics3")), tmp_path / "other")


def test_kto_and_self_distillation_take_images(model_of, rows, tmp_path):
    labelled = [json.loads(line) | {"label": n % 2 == 0} for n, line in enumerate(rows.read_text().splitlines())]
    path = jobs.write_rows(rows.with_name("labelled.jsonl"), labelled)
    strop.train(Job(model_of("qwen3_5"), path, objective="kto", steps=2, **OPTIONS), tmp_path / "kto")
    assert "kl" in jobs.metrics(tmp_path / "kto")[-1]
    assert strop.eval(Job(tmp_path / "kto", path))["rows"]

    strop.distill(Job(model_of("qwen3_5"), rows, steps=1, **OPTIONS), tmp_path / "distilled", max_tokens=30)
    sample = json.loads((tmp_path / "distilled/samples.jsonl").read_text().splitlines()[0])
    assert sample["messages"][0]["content"][0]["image"].startswith(str(rows.parent))
    assert len(strop.data(Job(model_of("qwen3_5"), tmp_path / "distilled/samples.jsonl"))["rows"][0]["input_ids"]) > 40


def test_predict_and_eval_take_the_runs_column_of_images_or_say_that_there_is_none(model_of, tmp_path, caplog):
    listed = [{"photo": image, "q": "Colour?", "other": "Colour?", "a": name} for image, name in PHOTOS[:3]]
    strop.train(Job(model_of("qwen3_5"), listed, columns="images=photo", steps=20, **OPTIONS), run := tmp_path / "run")
    for columns, out in (((), "a.csv"), ("prompt=other", "b.jsonl"), ((), "c.parquet")):
        found = strop.predict(Job(run, listed, columns=columns), tmp_path / out, max_tokens=8)
        assert [row["prediction"] for row in found] == NAMES
        assert [row["prediction_2"] for row in strop.predict(Job(run, tmp_path / out), max_tokens=8)] == NAMES
    assert "was trained on images" not in caplog.text
    strop.predict(Job(run, [{"q": "Colour?", "elsewhere": "0.png"}]), max_tokens=1)
    assert "was trained on images, and no prompt has one" in caplog.text

    unread = [{"image": "http://a.invalid", "q": "Colour?", "a": "red"}]
    strop.train(Job(model_of("qwen3_5"), unread, columns="images=none", steps=1), tmp_path / "blind")
    assert strop.predict(Job(tmp_path / "blind", unread), max_tokens=1)


def test_a_run_from_before_images_resumes_without_them(model_of, rows, tmp_path):
    job = Job(model_of("idefics3"), rows, columns=("prompt=question", "images=none"), steps=3, **OPTIONS)
    run = jobs.stopped(job, tmp_path / "run", 1)
    record = json.loads((run / "run.json").read_text())
    del record["native_experts"]
    (run / "run.json").write_text(json.dumps(record))
    strop.train(replace(job, columns="prompt=question"), run, resume=True)
    strop.train(job, tmp_path / "whole")
    reference.assert_close(jobs.adapter(run), jobs.adapter(tmp_path / "whole"), 1e-3)


def test_a_template_that_takes_only_parts_keeps_the_system_prompt(model_of, rows, tmp_path):
    strop.train(job := Job(model_of("llava"), rows, system="Be brief.", steps=1, **OPTIONS), run := tmp_path / "run")
    strop.export(run, "merged", tmp_path / "merged")
    served = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert "system\nBe brief.<|end|>" in served.apply_chat_template([user("Hi")], tokenize=False)
    assert strop.data(Job(run, rows))["rows"] == strop.data(job)["rows"]


def test_a_server_is_sent_each_image(model_of, rows, endpoint):
    endpoint.answer = lambda body: "red"
    strop.eval(Job(model_of("qwen3_5"), rows, max_rows=1), task="match", endpoint=endpoint.url)
    (image, text) = endpoint.requests[-1]["messages"][0]["content"]
    assert (image["image_url"]["url"][:22], text["text"]) == ("data:image/png;base64,", "Colour?")


def test_data_plan_and_chat_on_the_command_line(model_of, rows, capsys):
    model = model_of("qwen3_5")
    assert not main(["data", model, str(rows)])
    shown = capsys.readouterr().out
    assert "images: 9, of 9 to 36 tokens each" in shown
    assert "<|see|><|image_pad|>[x15]<|seen|>Colour?" in shown
    flags = ["--prompt", "Colour?", "--max-tokens", "8", "--dtype", "fp32", "--json"]
    assert not main(["chat", model, *flags, "--image", str(rows.parent / "0.png")])
    assert (
        json.loads(capsys.readouterr().out)["answer"].rstrip("\ufffd")
        == answers("qwen3_5", seeing.whole_model(model))[0]
    )
    for options, message in [({"image": "none.png"}, "is missing"), ({"image": "http://a.invalid/b"}, "fetches none")]:
        with pytest.raises(UserError, match=message):
            strop.chat(model, "Hi", **options)

    job = Job(model, rows, batch=1, steps=1)  # whose one step lacks the largest image
    frozen, trained = (strop.plan(replace(job, targets=x), gpu="h100") for x in ("all", "all,tower"))
    text = strop.plan(replace(job, columns="images=none"), gpu="h100")
    assert "vision" not in text["bytes_by_part"]
    assert 0 < frozen["bytes_by_part"]["vision"] < trained["bytes_by_part"]["vision"]
    assert frozen["trainable_parameters"] == text["trainable_parameters"] < trained["trainable_parameters"]


def test_each_step_is_packed_once(model_of, rows, tmp_path):
    with mock.patch("strop.training.scorer.micro_batches", wraps=micro_batches) as packing:
        strop.train(Job(model_of("qwen3_5"), rows, steps=3, **OPTIONS), tmp_path / "run")
    assert packing.call_count == 3 + 1  # the last update is checked on its batch


def test_even_a_tiny_tower_is_predicted_to_keep_the_gpu_waiting(model_of, rows):
    jobs = (Job(model_of("qwen3_5"), rows, max_rows=1, batch=1, steps=1, columns=x) for x in ((), "images=none"))
    with_image, without = (strop.plan(job, gpu="h100")["seconds"] for job in jobs)
    assert 0.003 < with_image - without < 0.005


def test_targets_in_the_tower_are_refused_where_they_could_not_learn(model_of, rows, tmp_path, small_job):
    with pytest.raises(UserError, match="--targets tower is for a model with a vision tower"):
        strop.train(replace(small_job, targets="all,tower"), tmp_path / "a")
    with pytest.raises(UserError, match="--targets projector learns from images, and the data has none"):
        strop.train(Job(model_of("qwen3_5"), rows, columns="images=none", targets="projector"), tmp_path / "b")
    pytest.importorskip("gguf")
    strop.train(Job(model_of("qwen3_5"), rows, targets="all,projector", steps=1), tmp_path / "c")
    with pytest.raises(UserError, match="adapts the vision tower"):
        strop.export(tmp_path / "c", "gguf", tmp_path / "c.gguf", check=False)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", "gemma4-two-way", "idefics3"])
def test_the_benchmarks_peer_takes_the_same_steps(model_of, rows, name):
    from strop.benchmark.arms import Arm, Timing, Tuning
    from strop.benchmark.timing import time_arm
    from strop.models.checkpoint import find

    job = Job(model_of(name), rows, **OPTIONS | {"lr": 1e-3, "batch": 4})
    ours, peer = (
        time_arm(Arm(engine, job, Plan(), Tuning(), engine), find(job.model), Timing(untimed=1, timed=2), lambda: None)
        for engine in ("strop", "hf")
    )
    assert ours["losses"] == pytest.approx(peer["losses"], abs=1e-3)
    assert ours["first_grad_norm"] == pytest.approx(peer["first_grad_norm"], rel=1e-4)
    assert 0 < ours["decoding_wait_share"] < 1


@pytest.mark.slow
def test_smolvlm_has_transformers_loss_and_answer_on_real_photos(shared):
    name, path = "HuggingFaceTB/SmolVLM-256M-Instruct", shared / "data/groceries/test.jsonl"
    job = Job(name, path, max_rows=1, image_tokens=320, dtype="fp32")
    processor = transformers.AutoProcessor.from_pretrained(name, size={"longest_edge": 1024})
    model, row = seeing.whole_model(name), json.loads(path.read_text().splitlines()[0])
    question, label = (each["content"] for each in row["messages"])
    messages = [user(seeing.Image.open(path.parent / row["images"][0]), question), answer(label)]
    prompt, whole = (
        processor.apply_chat_template(
            messages[:count], add_generation_prompt=count == 1, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(model.device)
        for count in (1, 2)
    )
    labels, start = whole["input_ids"].clone(), prompt["input_ids"].shape[1]
    labels[:, :start] = labels[:, -1] = -100
    with torch.no_grad():
        assert strop.eval(job, task="loss")["loss"] == pytest.approx(
            model(**whole, labels=labels).loss.item(), abs=1e-4
        )
    truth = processor.decode(model.generate(**prompt, max_new_tokens=12)[0, start:], skip_special_tokens=True)
    assert strop.predict(job, max_tokens=12)[0]["prediction"].strip() == truth.strip()
