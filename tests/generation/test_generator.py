"""The generator as a whole, held to transformers and to the trainer."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import mixtures
import numpy as np
import pytest
import reference
import runs
import tiny
import torch
from generating import RULE, greedy, limit, loaded, logprobs, requests, tokens

from strop import Job, Plan
from strop.corpus.example import TokenSequence
from strop.generation.generator import Generator
from strop.generation.request import Request, Rule
from strop.generation.runner import Runner
from strop.kernels.launch import form
from strop.models.hf import generation as through_transformers
from strop.models.native.generation import NativeModel
from strop.runs.trained import trained

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
NATIVE = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "qwen3_5": tiny.QWEN35,
    "qwen3_5_text": tiny.QWEN35,
    "gemma4": tiny.GEMMA_SMALL,
    "gemma4_text": tiny.GEMMA_LARGE,
}
PAGED = {
    "gemma3_text": {"sliding_window": 9, "final_logit_softcapping": 2.0, "sliding_window_pattern": 2},
    "gpt2": {"max_position_embeddings": 40, "scale_attn_by_inverse_layer_idx": True},
    "phi": {},
    "phi3": {"pad_token_id": None, "rope_parameters": LONGROPE, "original_max_position_embeddings": 30},
    "smollm3": {"pad_token_id": None, "no_rope_layer_interval": 2},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.3},
    "qwen3_moe": {"hidden_act": "relu", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    # With an activation that the native decoder lacks.
    **{name: NATIVE[name] | {"hidden_act": "relu"} for name in ("llama", "mistral", "qwen2", "qwen3")},
}
OTHERS = {"gemma2": {"sliding_window": 8}, "bloom": {}, "opt": {"max_position_embeddings": 40}, "mamba": {}}


def families(names, quick):
    marked = [pytest.param(name, marks=[] if name in quick else [pytest.mark.slow]) for name in names]
    return pytest.mark.parametrize("family", marked)


def assert_as_transformers(model, asked, completions):
    assert tokens(completions) == [greedy(model, each) for each in asked]
    for request, completion in zip(asked, completions, strict=True):
        expected = logprobs(model, request, completion).gather(1, torch.tensor(completion.tokens)[:, None])[:, 0]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        assert (completion.finish_reason == "stop") == (completion.tokens[-1] in RULE.stops)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("family", NATIVE)
def test_a_trainers_model_answers_as_peft_does_in_any_batch(tmp_path, monkeypatch, family):
    limit(monkeypatch, 4)
    job = Job(tiny.checkpoint(tmp_path, family, **NATIVE[family]), dtype="fp32", dropout=0.1)
    trainer = reference.trainer(job, Plan())
    trainer.model.seed(0, 0, True)
    completions = Generator(trainer.model.language_model())(requests(), RULE)
    assert_as_transformers(reference.peft_model(trainer).eval(), requests(), completions)


@families(PAGED, ("gemma3_text", "phi3"))
def test_a_model_through_transformers_uses_the_paged_cache(tmp_path, monkeypatch, family):
    limit(monkeypatch, 4)
    name, asked = tiny.checkpoint(tmp_path, family, **PAGED[family]), requests()
    with loaded(name) as generator:
        completions = generator(asked, RULE)
    assert isinstance(generator.model, through_transformers.TransformersModel)
    assert generator._runner
    assert tokens(completions) == [greedy(reference.whole_model(name).eval(), each) for each in asked]
    assert set(through_transformers.PAGED) == set(PAGED)


@families(OTHERS, ("opt",))
def test_any_other_model_goes_through_generate(tmp_path, monkeypatch, family):
    limit(monkeypatch, 4)
    name = tiny.checkpoint(tmp_path, family, **OTHERS[family])
    with loaded(name) as generator:
        assert_as_transformers(reference.whole_model(name).eval(), requests(), generator(requests(), RULE))
    assert not generator._runner


@pytest.mark.parametrize(
    ("weights", "targets", "native"),
    [
        ("nf4", "all-linear", True),
        ("figquant", ["v_proj", "up_proj"], True),
        ("bf16", ["q_proj", "v_proj"], True),
        ("bf16", ["q_proj", "lm_head"], False),
    ],
)
def test_a_saved_adapter_answers_as_peft_does(llama, tmp_path, weights, targets, native):
    run = runs.adapter(tmp_path, llama, {"weights": weights}, target_modules=targets)
    with loaded(run) as generator:
        completions = generator(requests(), RULE)
    assert_as_transformers(runs.reference(run, weights), requests(), completions)
    assert isinstance(generator.model, NativeModel) == native


def test_rope_that_changes_with_the_length_is_left_to_transformers(tmp_path):
    name = tiny.checkpoint(tmp_path, rope_parameters=LONGROPE | {"original_max_position_embeddings": 30})
    with loaded(name) as generator:
        assert tokens(generator(requests(), RULE)) == [greedy(reference.whole_model(name), x) for x in requests()]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"weights": "nf4", "dropout": 0.1}),
        ("qwen3", {"weights": "fp8"}),
        ("qwen3_5", {"method": "full"}),
        ("gemma4", {"method": "full"}),
        ("phi", {"dropout": 0.1}),
        ("opt", {"method": "full"}),
    ],
    ids=str,
)
def test_between_steps_it_has_the_trainers_log_probabilities(tmp_path, family, options):
    job = Job(
        tiny.checkpoint(tmp_path, family, **(PAGED | OTHERS | NATIVE)[family]), dtype="fp32", seq_len=40, **options
    )
    trainer, asked, seen = reference.trainer(job, Plan(recompute=1)), requests(5, temperature=1.0), []
    generator = Generator(trainer.model.language_model())
    for _ in range(2):
        seen.append(generator(asked, RULE))
        for request, completion in zip(asked, seen[-1], strict=True):
            ids = np.array([*request.prompt, *completion.tokens])
            score = trainer.evaluate([TokenSequence(ids, np.arange(len(ids)) >= len(request.prompt))])
            assert -np.mean(completion.logprobs) == pytest.approx(score.loss, abs=1e-4)
        trainer.step(reference.sequences([20, 9]), 0.01)
    assert seen[0] != seen[1]


def test_an_answer_depends_on_its_seed_and_not_on_its_company(llama, monkeypatch):
    asked = requests(14, temperature=1.3)
    asked[3] = replace(asked[3], temperature=0.0)
    with loaded(llama) as generator:
        together = tokens(generator(asked, RULE))
        assert together[3] == greedy(reference.whole_model(llama), asked[3])
        assert tokens(generator([replace(each, seed=each.seed + 99) for each in asked], RULE)) != together
    limit(monkeypatch, 3)
    assert tokens(Generator(generator.model)(asked[5:], RULE)) == together[5:]
    monkeypatch.setattr(through_transformers, "PAGED", ())
    model = reference.whole_model(llama)
    model.generation_config.repetition_penalty = 5.0
    assert tokens(Generator(through_transformers.TransformersModel(model))(asked, RULE)) == together


def test_penalties_are_those_of_transformers(llama, monkeypatch):
    limit(monkeypatch, 3)
    model, rule = reference.whole_model(llama), Rule(0, 1.0, (), repetition_penalty=1.5, suppressed=(*range(99),))
    with loaded(llama) as generator:
        found = tokens(generator(requests(), rule))
        assert found != tokens(generator(requests(), replace(rule, repetition_penalty=1.0)))
    assert found == [greedy(model, x, (), repetition_penalty=1.5, suppress_tokens=[*range(99)]) for x in requests()]


@pytest.mark.parametrize(
    "failure", [torch.OutOfMemoryError, partial(RuntimeError, "CUDA error: out of memory")], ids=["allocator", "driver"]
)
def test_when_memory_runs_out_fewer_go_at_a_time_and_no_token_comes_twice(llama, monkeypatch, failure):
    asked, run, streamed = requests(14, temperature=1.0), Runner.__call__, [[] for _ in range(14)]

    def scarce(self, step):
        if self.capacity.rows > most and max(step.stops) > 20 and not step.runs:
            raise failure()
        return run(self, step)

    with loaded(llama) as generator:
        expected, most = tokens(generator(asked, RULE)), 2
        monkeypatch.setattr(Runner, "__call__", scarce)
        assert (
            tokens(generator(asked, RULE, lambda index, token: streamed[index].append(token))) == expected == streamed
        )
        most = 0
        with pytest.raises(torch.OutOfMemoryError):
            generator(asked, RULE)


def test_native_chat_never_imports_transformers(llama):
    program = f"import strop, sys; strop.chat({str(llama)!r}, 'Hi', max_tokens=2); print('transformers' in sys.modules)"
    trained(str(llama)).facts  # noqa: B018 (which caches the tokenizer)
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.fixture
def recorded_graphs(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("Triton is interpreted only where there is no GPU")
    pytest.importorskip("triton")
    from recorded import graphs_on_the_cpu

    graphs_on_the_cpu(monkeypatch)
    for tile in ("_ROW_TILE", "_DOT_TILE"):  # few programs, which the interpreter needs
        monkeypatch.setattr(f"strop.kernels.few_rows.{tile}", (256, 128, 4, 1))
    monkeypatch.setattr("strop.kernels.paged_attention._SPLITS", (1,))


@pytest.mark.usefixtures("recorded_graphs")
@families(["qwen3", "qwen3_5_text", "gemma4", "granite", "gpt_oss"], ("qwen3", "qwen3_5_text"))
def test_interpreted_kernels_in_replayed_graphs_give_the_plain_answers(tmp_path, family):
    base = tiny.checkpoint(
        tmp_path / "base", family, **(PAGED | NATIVE | mixtures.FAMILIES | {"gemma4": NATIVE["gemma4"]})[family]
    )
    name = runs.adapter(tmp_path / "run", base, target_modules=["v_proj"], r=2) if family == "qwen3" else base
    asked = [Request((5, 6, 7)[:n], 6 - n, 0.9, n) for n in (1, 2, 3)]
    rule = Rule(5, 0.9, (), repetition_penalty=1.2)
    with loaded(name) as generator, form("triton"):
        expected = generator(asked, rule)
        generator._triton, generator._graphs, generator._runner = True, True, None
        found = generator(asked, rule)
    assert sorted(generator._runner._graphs) == [1, 2, 3]
    assert tokens(found) == tokens(expected)
    assert found[0].logprobs == pytest.approx(expected[0].logprobs, abs=1e-4)


@pytest.mark.usefixtures("recorded_graphs")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"method": "dora", "add_tokens": ("<|new|>",)}),
        pytest.param("qwen3_5_text", {"method": "full"}, marks=pytest.mark.slow),
        pytest.param("granite", {"dropout": 0.1}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_replayed_graphs_follow_the_weights_as_they_train(tmp_path, family, options):
    job = Job(tiny.checkpoint(tmp_path, family, **(PAGED | NATIVE)[family]), dtype="fp32", seq_len=32, **options)
    trainer, asked, rule = reference.trainer(job, Plan()), [Request((5,), 2, 0.9, 0)], Rule(0, 1.0, (), tempered=True)
    graphed, seen = Generator(trainer.model.language_model()), []
    graphed._triton = graphed._graphs = True
    for _ in range(2):  # the first captures its graph, and the second replays it
        (found,), (expected,) = graphed(asked, rule), Generator(trainer.model.language_model())(asked, rule)
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        seen.append(graphed._runner._graphs[1])
        trainer.step(reference.sequences([20, 9]), 0.01)
    assert seen[0] is seen[1]


@pytest.mark.usefixtures("recorded_graphs", "interpreted")
def test_many_rows_read_the_margin_of_the_adapter_as_it_now_is(tmp_path):
    job = Job(tiny.checkpoint(tmp_path, "qwen2", num_hidden_layers=1), dtype="fp32", seq_len=32, targets="attn")
    model, asked = reference.trainer(job, Plan()).model, [Request((5, n), 2, 0.0, 0) for n in (6, 7)]
    folded = Generator(model.language_model())
    folded._triton = folded._graphs = True
    for _ in range(2):
        model.parameters.values += 0.05 * torch.randn_like(model.parameters.values)
        for found, expected in zip(folded(asked, RULE), Generator(model.language_model())(asked, RULE), strict=True):
            assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert any(each._folded for each in folded.model._linears)
    assert 2 in folded._runner._graphs  # one row would not read the margin


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize(
    ("family", "weights"),
    [
        *(("qwen3", weights) for weights in ("bf16", "nf4", "figquant", "fp8")),
        *((family, "bf16") for family in ("mistral", "qwen2", "gemma4", "qwen3_5", "granite")),
    ],
)
def test_on_a_gpu_log_probabilities_are_within_twice_the_error_of_plain_bf16(
    tmp_path, monkeypatch, family, weights, count
):
    limit(monkeypatch, 70, 256)
    name = tiny.checkpoint(tmp_path, family, torch.bfloat16, **(PAGED | NATIVE)[family])
    subject = trained(str(name if family in tiny.TOWERS else runs.adapter(tmp_path / "run", name)), weights)
    asked = [replace(each, max_tokens=60) for each in requests(100)[-count:]]
    with loaded(subject.job.model, weights, "bf16") as generator:
        completions = generator(asked, Rule(0, 1.0, ()))
    assert generator._runner._graphs
    errors = []
    with subject.loaded() as plain, replace(subject, job=replace(subject.job, dtype="fp32")).loaded() as exact:
        for request, completion in zip(asked, completions, strict=True):
            chosen = torch.tensor(completion.tokens)[:, None]
            truth, rounded = (logprobs(each, request, completion).gather(1, chosen)[:, 0] for each in (exact, plain))
            errors.append(torch.stack([torch.tensor(completion.logprobs) - truth, rounded - truth]))
    ours, theirs = torch.cat(errors, 1).norm(dim=1)
    assert ours <= 2 * theirs
