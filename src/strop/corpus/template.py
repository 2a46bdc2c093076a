"""A chat template, and how to find an answer in it.

An answer's context is what inference feeds: the messages before it, rendered with the generation prompt. The answer
is what rendering one more message adds to that, up to the token that stops it. No template is known by name: what one
can do is found by rendering a few probes.
"""

import os
from collections.abc import Mapping
from typing import Any

from strop.corpus.conversation import BadRow, Conversation
from strop.corpus.sandbox import compile_template
from strop.job import UserError

Message = dict[str, Any]
_OTHER = "Use another model, or --template."
_END = "\ufdd2"  # a Unicode noncharacter, which marks where an unfinished answer ends

_QUESTION = {"role": "user", "content": "Probe question"}
_ANSWER = {"role": "assistant", "content": "Probe answer"}
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": "probe_tool", "description": "Probe", "parameters": _SCHEMA}}]
_CALL = {"type": "function", "id": "probe0000", "function": {"name": "probe_call", "arguments": {"x": "y"}}}
_CALLER = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


class Template:
    def __init__(self, source: str, variables: Mapping[str, str], added: Mapping[str, bool]) -> None:
        """`variables` are bos_token and its like; `added` says of each added token whether it is special."""
        self._render = compile_template(source, {**variables, "documents": None})
        self._knows_think = "</think>" in source
        # An Alpaca row's input follows its instruction, under the classic heading where the template knows of that.
        self.before_input = "\n\n### Input:\n" if "### Input:" in source else "\n\n"
        try:
            prompt, whole = self.render([_QUESTION], None, True), self.render([_QUESTION, _ANSWER], None, False)
        except BadRow as error:
            raise UserError(f"even for one question and its answer, {error}") from None
        if _QUESTION["content"] not in prompt or _ANSWER["content"] not in whole:
            raise UserError("the chat template does not write the messages. Give --template a Jinja chat template.")
        # What the generation prompt writes beyond the opening of a finished answer, such as "<think>\n".
        self._prefill = prompt[len(os.path.commonprefix([prompt, whole])) :]  # noqa: RUF071
        self._opens_thought = self._prefill.strip() == "<think>"
        self._starts_in_thought = prompt.rstrip().endswith("<think>")

        tail = whole.rpartition(_ANSWER["content"])[2]
        closers = [token for token in added if token in tail]
        self.lacks_stop, eos = not closers, variables.get("eos_token", "")
        if not (closers or eos):
            raise UserError("the tokenizer has no end-of-text token to stop answers with. Set its eos_token.")
        # Of several, the one that ends the turn, not a tag inside it or the end of the whole conversation.
        later = self._probe([_QUESTION, _ANSWER, _QUESTION], None, prompt=True).rpartition(_ANSWER["content"])[2]
        closers.sort(
            key=lambda token: (token not in later, token != eos, not added[token], tail.find(token), -len(token))
        )
        self.stop = closers[0] if closers else eos
        self._trailer = tail.partition(self.stop)[2] if closers else tail[len(tail.rstrip()) :]

        call = self._probe([_QUESTION, _CALLER], _TOOLS)
        result = {"role": "tool", "content": "Probe result", "tool_call_id": _CALL["id"]}
        thought = _ANSWER | {"reasoning_content": "Probe thought"}
        self._has_calls, self._has_tools = "probe_call" in call, "probe_tool" in call
        self._has_results = "Probe result" in self._probe([_QUESTION, _CALLER, result], _TOOLS)
        self._has_reasoning = "Probe thought" in self._probe([_QUESTION, _aliased(thought)], None)
        system = self._probe([{"role": "system", "content": "Probe system"}, _QUESTION], None, prompt=True)
        self._drops_system = bool(system) and "Probe system" not in system

        ends = [token for token in added if call.removesuffix(self._trailer).rstrip().endswith(token)]
        self.stops = tuple(dict.fromkeys([self.stop, *(ends if self._has_calls and closers else ())]))
        self.turn_tokens = {token for token in added if token in whole and not token[0].isalnum()}

    def render(self, messages: list[Message], tools: Any, prompt: bool, thinking: bool = False) -> str:
        variables = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        try:
            return self._render(variables | {"enable_thinking": True} if thinking else variables)
        except Exception as error:  # a template is a program, and fails in any of Python's ways
            raise BadRow(f"the chat template fails: {error!s:.300} (change the row, or give --template).") from None

    def _probe(self, messages: list[Message], tools: Any, prompt: bool = False) -> str:
        try:
            return self.render(messages, tools, prompt)
        except BadRow:
            return ""

    def fit(self, conversation: Conversation, notes: set[str]) -> list[Message]:
        """The messages as this template takes them. What it would lose is refused, or goes into `notes`."""
        if conversation.tools and not self._has_tools:
            notes.add("have tool schemas, which the template leaves out")
        messages = []
        for message in conversation.messages:
            if "tool_calls" in message and not self._has_calls:
                raise BadRow(f"the row has a tool call, and the chat template has no place for one. {_OTHER}")
            if message["role"] == "tool" and not self._has_results:
                raise BadRow(f"the row has a tool's result, and the chat template has no place for one. {_OTHER}")
            if message["role"] == "system" and self._drops_system:
                raise BadRow(f"the row has a system message, and the chat template has no place for one. {_OTHER}")
            thinks = message["role"] == "assistant" and self._has_reasoning
            messages.append(_aliased(self._parted(message) if thinks else message))
        return messages

    def turn(self, messages: list[Message], position: int, tools: Any, notes: set[str]) -> tuple[str, str]:
        """The context of the answer at `position`, and the answer as the model should write it, with its stop token."""
        history, message = messages[:position], messages[position]
        if message.get("cut_off"):
            context, answer = self.turn([*history, self._marked(message)], position, tools, notes)
            return context, answer.rpartition(_END)[0]
        if self._opens_thought:
            message = self._parted(message)
        reasoning = message.get("reasoning_content", "").strip()
        context, answer = self._split(history, message, tools, bool(reasoning))
        if reasoning not in answer:
            notes.add("have reasoning, which the template leaves out; to learn it, put it in the content")
            context, answer = self._split(history, message, tools, False)
        if message["content"].strip() not in answer:
            notes.add("have an answer with text that the template leaves out, as some do beside a tool call")
        if len(calls := message.get("tool_calls", ())) > 1:
            fewer = message | {"tool_calls": calls[:-1]}
            if self._split(history, fewer, tools, bool(reasoning))[1] == answer:
                raise BadRow("the chat template writes only one tool call to a message. Give each call its own.")
        return context, self._stopped(answer)

    def _marked(self, message: Message) -> Message:
        """An unfinished answer as a whole one, with a mark where it ends: the template closes all that is open."""
        message = self._parted(message) if self._opens_thought else message
        last = "content" if message["content"] else "reasoning_content"
        return _aliased(message | {last: message.get(last, "") + _END, "cut_off": False})

    def _split(self, history: list[Message], message: Message, tools: Any, thinking: bool) -> tuple[str, str]:
        context = prompt = self.render(history, tools, True, thinking)
        whole = self.render([*history, message], tools, False, thinking)
        if not whole.startswith(context.removesuffix(self._prefill)):
            # The answer changes how the history is written, so see how it is written after no history to speak of.
            prompt = self.render([_QUESTION], None, True, thinking)
            whole, actual = self.render([_QUESTION, message], None, False, thinking), whole
            opening = prompt.removesuffix(self._prefill)
            if not whole.startswith(opening) or not actual.endswith(whole[len(opening) :]):
                raise BadRow("the chat template writes this answer in a way that its prompt cannot lead to. Mend it.")
        if whole.startswith(prompt):
            return context, whole[len(prompt) :]
        thought = f"{message.get('reasoning_content', '').strip()}\n</think>\n\n" if self._opens_thought else ""
        return context, thought + whole[len(prompt) - len(self._prefill) :]

    def _stopped(self, answer: str) -> str:
        answer = answer.removesuffix(self._trailer)
        if self.lacks_stop:
            return answer + self.stop
        return answer if answer.endswith(self.stops) else answer.rstrip().removesuffix(self.stop) + self.stop

    def _parted(self, message: Message) -> Message:
        """With reasoning that is written into the content moved to its own field."""
        thought, closed, content = message["content"].lstrip().partition("</think>")
        opened, cut_off = thought.startswith("<think>"), message.get("cut_off")
        thinks = (opened or self._knows_think) if closed else cut_off and (opened or self._starts_in_thought)
        if not thinks or "reasoning_content" in message:
            return message
        thought = thought.removeprefix("<think>").strip("\n")
        reasoning = {"reasoning_content": thought} if thought or cut_off else {}
        return message | {"content": content.lstrip("\n")} | reasoning


def _aliased(message: Message) -> Message:
    """With the reasoning under each of the names that templates read."""
    reasoning = message.get("reasoning_content")
    return message | {"thinking": reasoning, "reasoning": reasoning} if reasoning else message
