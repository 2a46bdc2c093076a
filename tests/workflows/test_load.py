import ast
import inspect
from unittest import mock

import jobs
import pandas
import pytest
import reference
import runs
import tiny

import strop
from strop import Job, UserError
from strop.corpus.prepare import prepare


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    base = tiny.checkpoint(tmp_path_factory.mktemp("base"))
    return runs.adapter(tmp_path_factory.mktemp("run"), base, {"dtype": "fp32"})


@pytest.mark.parametrize("weights", [None, "nf4"])
def test_a_loaded_model_does_what_its_name_does_and_reads_no_weights_again(run, weights):
    def everything(model, **options):
        job = Job(model, jobs.ROWS[:3])
        return (
            strop.chat(model, "Say 0.", temperature=0, max_tokens=4, **options)["answer"],
            [row["prediction"] for row in strop.predict(job, max_tokens=4, **options)],
            strop.eval(job, base=False, **options)["loss"],
        )

    answer, predictions, loss = everything(run, weights=weights)
    model = strop.load(run, weights=weights)
    with mock.patch("strop.models.checkpoint.Tensors", None):
        assert everything(model) == (answer, predictions, pytest.approx(loss, abs=1e-5))
        assert model.generate("Say 0.", max_tokens=4) == predictions[0]
        assert model.generate(["Say 0.", [{"role": "user", "content": "Say 1."}]], max_tokens=4) == predictions[:2]
        scores = model.score(jobs.ROWS[:3])
    truth = runs.reference(run, weights or "bf16").requires_grad_()
    sequences = prepare(Job(run, jobs.ROWS[:3])).train.sequences(range(3))
    assert scores == pytest.approx([-reference.backward(truth, [x])[0] * x.supervised for x in sequences], rel=1e-4)


def test_it_is_compared_with_its_base_trained_on_and_refuses_what_it_cannot_score(run, tmp_path):
    model = strop.load(run)
    (row,) = strop.eval(Job(model, jobs.ROWS[:3]))["rows"]
    assert row["base"] == pytest.approx(strop.eval(Job(run, jobs.ROWS[:3]))["rows"][0]["base"]) != row["model"]
    before = model.score(jobs.ROWS[:1])
    strop.train(Job(model, jobs.ROWS, steps=1, lr=0.1), tmp_path)
    assert model.score(jobs.ROWS[:1]) == before
    with pytest.raises(UserError, match="row 2 is too long"):
        model.score([jobs.ROWS[0], {"prompt": "Q", "answer": "a" * 99}], seq_len=64)
    with pytest.raises(UserError, match="a list of its own"):
        model.generate([{"role": "user", "content": "Q"}])


def test_tables_and_earlier_predictions_are_answered_and_a_replaced_folder_is_noticed(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    strop.train(Job(run, jobs.ROWS, steps=1), "run")
    model = strop.load("run")
    monkeypatch.chdir(run)
    wanted = model.generate(["a", "b"], max_tokens=3)
    assert model.generate(pandas.DataFrame({"prompt": ["a", "b"], "prediction": "old"}), max_tokens=3) == wanted
    assert len({model.generate("a", max_tokens=8, temperature=1, seed=seed) for seed in (0, 1)}) == 2
    strop.train(Job(run, jobs.ROWS, steps=2), tmp_path / "run", overwrite=True)
    with pytest.raises(UserError, match="has changed since it was loaded"):
        strop.chat(model, "a")


def test_editors_see_every_function():
    imports = [x for x in ast.walk(ast.parse(inspect.getsource(strop))) if isinstance(x, ast.ImportFrom)]
    seen = {x.names[0].asname: x.module for x in imports if x.names[0].asname}
    assert seen == {name: getattr(strop, name).__module__ for name in (*strop._COMMANDS, "load")}
