import json

import pytest

from strop import Job, UserError
from strop.corpus.prepare import prepare

PLAIN = "user:Q|assistant:«A|»"
TOOL_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def chat(*turns, role="role", content="content"):
    return [{role: who, content: text} for who, text in zip(turns[::2], turns[1::2], strict=True)]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("user", "Q", "assistant", "A")},
        {"messages": json.dumps(chat("user", "Q", "assistant", "A"))},
        {"messages": chat("user", "Q", "assistant", "A"), "prompt": "other", "tools": None, "label": True},
        chat("user", "Q", "assistant", "A"),
        {"conversations": chat("human", "Q", "gpt", "A", role="from", content="value")},
        {"conversation": chat("Human", "Q", "bot", "A", role="from", content="text")},
        {"messages": chat("user", [{"type": "text", "text": "Q"}], "model", [{"text": ""}, {"text": "A"}])},
        {"messages": [*chat("user", "Q"), {"role": "assistant", "content": "A", "tool_calls": None}]},
        {"instruction": "Q", "input": "", "output": "A", "text": "all of it"},
        {"instruction": "Q", "input": None, "output": "A", "system": "", "history": []},
        {"instruction": "Q", "input": float("nan"), "response": "A"},
        {"prompt": "Q", "completion": "A"},
        {"prompt": chat("user", "Q"), "completion": chat("assistant", "A")},
        {"Question": "Q", " Answer ": "A", "id": 7},
        {"input": "Q", "output": "A"},
        {"problem": "Q", "solution": "A"},
        {"query": "Q", "response": "A", "code": "other"},
        {"user": "Q", "assistant": "A"},
    ],
    ids=str,
)
def test_shapes_need_no_flags(seen, write, row):
    assert seen(write("rows.jsonl", [row, row])) == [PLAIN] * 2


def test_alpaca_with_input_system_and_history(seen):
    row = {"instruction": "Q", "input": "I", "output": "A", "system": "S", "history": [["P", "B"]]}
    assert seen([row]) == ["system:S|user:P|assistant:«B|»user:Q\n\nI|assistant:«A|»"]


def test_turns_given_as_the_prompt_are_context(seen):
    row = {"prompt": chat("user", "P", "assistant", "B", "user", "Q"), "completion": chat("assistant", "A")}
    assert seen([row]) == ["user:P|assistant:B|" + PLAIN]


def test_a_weight_of_zero_keeps_an_answer_as_context(seen):
    messages = [*chat("user", "P"), {"role": "assistant", "content": "B", "weight": 0}, *chat("user", "Q", "gpt", "A")]
    assert seen([{"messages": messages}]) == ["user:P|assistant:B|" + PLAIN]


def test_values_that_are_not_text_keep_their_spelling(seen, write):
    values = ["1.10", "1e5", "7", "true", '{"é": [1]}']
    path = write("rows.jsonl", "".join(f'{{"prompt": "Q", "answer": {value}}}\n' for value in values))
    assert seen(path) == [PLAIN.replace("A", value) for value in values]


def test_columns_map_any_other_shape(seen):
    row = {"Frage": "Q", "Die Antwort": "A", "text": "T", "answer": "other"}
    assert seen([row], columns=["prompt=Frage", "answer=Die Antwort"]) == [PLAIN]
    assert seen([row], columns=["question=frage,output=Die Antwort"]) == [PLAIN]
    assert seen([row], columns=["text=answer"]) == ["o«ther|»"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["promt=a"], "Did you mean prompt"),
        (["prompt"], "Give PART=COLUMN"),
        (["prompt=a", "question=b"], "names the prompt twice"),
        (["prompt=questoin"], "names 'questoin', but the row has 'question', 'answer'. Did you mean question"),
        (["system=sys"], "names 'sys', but no row has it"),
        (["text=a", "answer=b"], "mixes shapes"),
    ],
)
def test_mistaken_columns(seen, columns, message):
    with pytest.raises(UserError, match=message):
        seen([{"question": "Q", "answer": "A"}], columns=columns)


def test_tools_and_arguments_come_through_unchanged(seen, write):
    function = {"name": "f", "parameters": {"z": {"default": None}, "é": "<b>"}}
    tool, call = {"type": "function", "function": function}, {"name": "f", "arguments": {"z": None, "é": '"'}}
    encoded = call | {"arguments": json.dumps(call["arguments"])}
    rows = [
        {"messages": [*chat("user", "Q"), caller, *chat(role, "R", "assistant", "A")], "tools": tools}
        for caller, role, tools in [
            ({"role": "assistant", "content": None, "tool_calls": [{"function": call}]}, "tool", [tool]),
            ({"role": "assistant", "tool_calls": [{"id": "1", "function": encoded}]}, "tool", json.dumps([tool])),
            ({"role": "assistant", "function_call": encoded}, "function", [function]),
            ({"from": "function_call", "value": json.dumps(call)}, "observation", json.dumps([function])),
        ]
    ]
    schemas, written = (json.dumps(each, ensure_ascii=False) for each in ([tool], call))
    expected = f"{schemas}user:Q|assistant:«{written}|»tool:R|assistant:«A|»"
    assert seen(write("rows.jsonl", rows), template=write("t.jinja", TOOL_TEMPLATE)) == [expected] * 4


def test_arrow_adds_no_null_keys(seen, write, tmp_path):
    import pyarrow.parquet

    calls = [{"name": "f", "arguments": {key: 1}} for key in "xy"]
    rows = [{"messages": [*chat("user", "Q"), {"role": "assistant", "tool_calls": [call]}]} for call in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    template = write("t.jinja", TOOL_TEMPLATE)
    expected = [PLAIN.replace("A", json.dumps(call)) for call in calls]
    assert seen(tmp_path / "rows.parquet", template=template) == expected
    assert seen(pytest.importorskip("datasets").Dataset.from_list(rows), template=template) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": chat("user", "Q", "asistant", "A")}, "unknown role 'asistant'. Use system, user, assistant"),
        ({"messages": chat("user", [{"type": "image_url", "image_url": {}}])}, "part of type 'image_url'"),
        ({"messages": chat("user", "<image>", "gpt", "A"), "images": ["a.png"]}, "the row has 'images'"),
        ({"messages": [{"role": "user", "contnet": "Q"}]}, "the content of the user message has no value"),
        ({"messages": ["Q", "A"]}, "the message 'Q' has no role"),
        ({"messages": [{"role": "gpt", "content": "A", "weight": 0.5}]}, "the weight 0.5"),
        ({"messages": [{"role": "gpt", "tool_calls": [{"name": "f", "arguments": "{x"}]}]}, "is not valid JSON"),
        ({"messages": chat("user", "Q") * 2001}, "limit of 2,000 messages"),
        ({"instruction": "Q", "output": None}, "found no answer in a row with 'instruction'"),
        ({"input": "", "output": "A"}, "the prompt is empty"),
        ({"problem": "Q", "solution": "A", "answer": "B"}, "could each be the answer. Choose with --columns"),
        ({"question": "Q", "answer": ["A", "B"]}, "the answer is a list of values"),
        ({"question": "Q", "answer": "\ud83d"}, "half of a surrogate pair"),
        ({"title": "T"}, "found no conversation or text in a row with 'title'"),
        ("Q", "'Q' is no row"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_row_is_named_or_skipped_and_counted(model, write, row, message):
    path = write("rows.jsonl", [{"prompt": "Q", "answer": "A"}, row])
    with pytest.raises(UserError, match=rf"rows\.jsonl, line 2: .*{message}.*--skip-bad-rows"):
        prepare(Job(model, path))
    prepared = prepare(Job(model, path, skip_bad_rows=True))
    assert len(prepared.train) == 1
    assert prepared.summary()[-1].startswith(f"  dropped: rows that cannot be read: 1 (first: {path}, line 2: ")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"messages": chat("user", "Q", "gpt", "A"), "chosen": {}, "rejected": {}},
        {"input": {"messages": []}, "preferred_output": [], "non_preferred_output": []},
        {"prompt": "Q", "completion": "A", "label": False},
        {"prompt": "Q", "completion": "A", "label": "FALSE"},
        {"messages": chat("user", "Q", "gpt", "A"), "kto_tag": 0},
    ],
)
def test_preference_data_is_refused_by_name_and_never_skipped(seen, row):
    with pytest.raises(UserError, match="row 2: this is preference data"):
        seen([{"prompt": "Q", "answer": "A"}, row], skip_bad_rows=True)


def test_chosen_answers_can_be_named(seen):
    assert seen([{"prompt": "Q", "chosen": "A", "rejected": "B"}], columns=["answer=chosen"]) == [PLAIN]
    row = {"conversations": chat("human", "Q"), "chosen": {"from": "gpt", "value": "A"}, "rejected": {}}
    assert seen([row], columns=["answer=chosen"]) == [PLAIN]
    row = {"prompt": "Q", "chosen": chat("user", "Q", "assistant", "A"), "rejected": []}
    assert seen([row], columns=["messages=chosen"]) == [PLAIN]
    with pytest.raises(UserError, match="holds the prompt too"):
        seen([row], columns=["answer=chosen"])
