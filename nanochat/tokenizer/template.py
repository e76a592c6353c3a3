"""An instruction-tuned model's own layout of a conversation: a Jinja template, which runs in Jinja's sandbox.

A template writes one string, in which its own special tokens and a user's spelling of them would look alike. So the
tokenizer here knows each special token only by a secret spelling, and only what the template wrote gets that:

    a user writes   <|im_end|>   which enters as   <{ESCAPE}|im_end|>   and is encoded as the text   <|im_end|>
    the template    <|im_end|>                                          is encoded as the token      {KEY}<|im_end|>
"""

import json
import os.path
import re
import uuid
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, NoReturn

import jinja2.sandbox
import tokenizers

from nanochat.runtime.errors import UserError

CALCULATOR = {"python": ("<|python_start|>", "<|python_end|>"), "python_output": ("<|output_start|>", "<|output_end|>")}
Messages = Sequence[Mapping[str, Any]]
TEMPLATE_DATE = date(2024, 7, 26)  # for those that ask: today's would change a resumed run's rows


def compile_template(source: str) -> jinja2.Template:
    """With the settings and helpers that transformers gives a template."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    options: Any = {"trim_blocks": True, "lstrip_blocks": True, "extensions": ["jinja2.ext.loopcontrols"]}
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(**options)
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)  # a tag that only marks replies
    source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
    return environment.from_string(source, {"raise_exception": refuse, "strftime_now": TEMPLATE_DATE.strftime})


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, str], definition: str, closing: int) -> None:
        """`closing` is the token that ends a reply."""
        self._template, self._variables = compile_template(source), variables
        self._escape, self._key = uuid.uuid4().hex, f"<{uuid.uuid4().hex}>"
        self._backend = backend = tokenizers.Tokenizer.from_str(definition)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        special = {number: token for number, token in backend.get_added_tokens_decoder().items() if token.special}
        self._real_ids = {}
        for number, token in special.items():
            options = {"lstrip": token.lstrip, "rstrip": token.rstrip, "normalized": False}
            backend.add_tokens([tokenizers.AddedToken(self._key + token.content, **options)])
            self._real_ids[backend.token_to_id(self._key + token.content)] = number
        self._spellings = sorted((token.content for token in special.values()), key=len, reverse=True)
        self._special = "|".join(map(re.escape, self._spellings))
        self._closing = self._key + special[closing].content

    def prompt(self, conversation: Messages) -> list[int]:
        """Up to where the assistant speaks. A last reply is left open."""
        if conversation[-1]["role"] != "assistant":
            return self._encode(self._write(conversation))[0]
        return self._encode(self._write(conversation[:-1]) + self._unlock(self._content(conversation[-1])))[0]

    def render(self, conversation: Messages) -> tuple[list[int], list[bool]]:
        """The ids, and which of them are learned. A reply begins where the prompt for it would end."""
        text, end = self._write(conversation), 0
        learned = bytearray(len(text))
        for index, message in enumerate(conversation):
            if message["role"] != "assistant":
                continue
            start = len(os.path.commonprefix([self._write(conversation[:index]), text]))  # noqa: RUF071
            if start < end or (closing := text.find(self._closing, start)) < 0:
                raise UserError("This model's chat template does not keep its turns in order. Train its base model.")
            end = closing + len(self._closing)
            learned[start:end] = b"\1" * (end - start)
            for part in parts_of(message):
                written = self._unlock(self._part(part)).strip()
                found = text.find(written, start, end)
                if not part.get("learned", True) and part == parts_of(message)[-1]:
                    learned[start:end] = bytes(end - start)  # the closing token goes with the last part
                elif found >= 0 and (part["type"] == "python_output" or not part.get("learned", True)):
                    learned[start : found + len(written)] = bytes(found + len(written) - start)
                start = found + len(written) if found >= 0 else start
        ids, ends = self._encode(text[:end] if conversation[-1]["role"] == "assistant" else text)
        return ids, [bool(learned[max(0, position - 1)]) for position in ends]

    def _write(self, conversation: Messages) -> str:
        messages = [{"role": message["role"], "content": self._content(message)} for message in conversation]
        is_prompt = messages[-1]["role"] != "assistant"
        try:
            text = self._template.render(messages=messages, add_generation_prompt=is_prompt, **self._variables)
        except jinja2.TemplateError as error:
            raise UserError(f"The model's chat template refuses a conversation: {error}") from None
        return self._unlock(text)

    def _content(self, message: Mapping[str, Any]) -> str:
        # Neighbouring texts are escaped together, or each could hold half of a special token.
        pieces, text = list[str](), ""
        for part in parts_of(message):
            if part["type"] == "text":
                text += part["text"]
            else:
                pieces, text = [*pieces, self._escaped(text), self._part(part)], ""
        return "".join(pieces) + self._escaped(text)

    def _part(self, part: Mapping[str, Any]) -> str:
        opening, closing = CALCULATOR.get(part["type"], ("", ""))
        if opening and opening not in self._spellings:  # it has not learned to use the calculator
            opening, closing = ("<<", ">>") if part["type"] == "python" else ("", "")
        return opening + self._escaped(part["text"]) + closing

    def _escaped(self, text: str) -> str:
        return re.sub(f"(?={self._special}).", lambda first: first[0] + self._escape, text)

    def _unlock(self, text: str) -> str:
        return re.sub(self._special, lambda token: self._key + token[0], text).replace(self._escape, "")

    def _encode(self, text: str) -> tuple[list[int], list[int]]:
        """The ids, and where in the text each ends."""
        encoding = self._backend.encode(re.sub("[\ud800-\udfff]", "\ufffd", text), add_special_tokens=False)
        return [self._real_ids.get(token, token) for token in encoding.ids], [end for _, end in encoding.offsets]


def parts_of(message: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [{"type": "text", "text": message["content"]}] if isinstance(message["content"], str) else message["content"]
