"""A model's chat template: messages to prompt ids, rendered as transformers does, in Jinja's sandbox."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NoReturn, Self

from smol.errors import SmolError
from smol.formats.metadata import Metadata
from smol.models.template_meter import TemplateLimitError
from smol.models.template_sandbox import MeteredTemplate
from smol.models.tokenizer import Tokenizer
from smol.reporter import SILENT, Reporter

Message = Mapping[str, str]  # "role" and "content".

# What templates call their switch for thinking, the usual name first, with its values for off and on.
_THINKING_SWITCHES = {"enable_thinking": (False, True), "thinking": (False, True), "thinking_budget": (0, -1)}
_TRIAL_TEXT = "8052417963"  # No template holds it, and no filter changes it.


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self._tokenizer = tokenizer

    @classmethod
    def from_metadata(cls, metadata: Metadata, tokenizer: Tokenizer, reporter: Reporter = SILENT) -> Self | None:
        """The model's default template; or None, with a note."""
        source = metadata.text("tokenizer.chat_template", "")
        if "messages" in source:
            return cls(source, tokenizer)
        if source:  # Such as the bare name of a template that is built into another program.
            fault = "a chat template that never shows the messages"
        elif "tokenizer.chat_templates" in metadata:
            fault = f"no default among its chat templates ({', '.join(metadata.texts('tokenizer.chat_templates'))})"
        else:
            fault = "no chat template"
        reporter.note(f"This model has {fault}, so it completes the text as it is.")
        return None

    @property
    def has_thinking_switch(self) -> bool:
        """Whether `thinking` changes the prompt."""
        return self._thinking_switch is not None

    def encode(self, messages: Sequence[Message], thinking: bool | None = None) -> list[int]:
        """The prompt for the assistant's next turn. Only the template can write special tokens, never a message.

        `thinking` is None for the template's own default, and is ignored where it has no switch.
        """
        special = self._tokenizer.special
        # Through rendering, a special token's name in a message is disguised as a number that no text holds.
        # Digits pass unchanged through filters such as `trim`, `upper` and `tojson`.
        mark = f"{int.from_bytes(os.urandom(12)):029d}"

        def disguise(text: str) -> str:
            pieces, at = [], 0
            for start, name in special.find(text):
                pieces += [text[at:start], f"{mark}{special.ids[name]:08d}"]
                at = start + len(name)
            return "".join(pieces) + text[at:]

        def restore(text: str) -> str:
            return re.sub(mark + r"(\d{8})", lambda number: self._tokenizer.tokens[int(number[1])], text)

        text = self.render([{key: disguise(value) for key, value in message.items()} for message in messages], thinking)
        parts = (restore(part) if isinstance(part, str) else part for part in special.split(text))
        # llama.cpp adds BOS by itself, so publishers take it out of the templates in its files.
        return self._tokenizer.encode_parts(parts, add_bos=not self._tokenizer.is_exact)

    def render(self, messages: Sequence[Message], thinking: bool | None = None) -> str:
        """The prompt as text, in which special tokens can no longer be told from their names in a message."""
        if thinking is None or (switch := self._thinking_switch) is None:
            return self._render(messages, {})
        return self._render(messages, {switch: _THINKING_SWITCHES[switch][thinking]})

    @cached_property
    def _thinking_switch(self) -> str | None:
        """Found by trial, since a template may name a variable and never heed it."""
        greeting = [{"role": "user", "content": "Hello"}]
        for name, (off, on) in _THINKING_SWITCHES.items():
            try:
                if name in self.source and self._render(greeting, {name: off}) != self._render(greeting, {name: on}):
                    return name
            except SmolError as error:
                if isinstance(error.__cause__, TemplateLimitError):
                    break
        return None

    @cached_property
    def _wants_parts(self) -> bool:
        """The templates of some models with a vision tower show a message only if it is a list of typed parts."""

        def shows(content: object) -> bool:
            try:
                return _TRIAL_TEXT in self._fill([{"role": "user", "content": content}], {})
            except SmolError as error:
                if isinstance(error.__cause__, TemplateLimitError):
                    raise
                return False

        return "text" in self.source and not shows(_TRIAL_TEXT) and shows(_as_parts(_TRIAL_TEXT))

    def _render(self, messages: Sequence[Message], switches: Mapping[str, object]) -> str:
        if self._wants_parts:
            return self._fill([{**message, "content": _as_parts(message["content"])} for message in messages], switches)
        return self._fill(messages, switches)

    def _fill(self, messages: Sequence[Mapping[str, object]], switches: Mapping[str, object]) -> str:
        tokenizer = self._tokenizer
        ids = {"bos": tokenizer.bos_id, "eos": tokenizer.eos_id, "unk": tokenizer.unk_id, "pad": tokenizer.pad_id}
        names = {f"{role}_token": tokenizer.tokens[id_] for role, id_ in ids.items() if id_ is not None}
        variables = {"tools": None, "documents": None, "add_generation_prompt": True, "raise_exception": _refuse}
        try:
            return self._template.render(messages, {**variables, **names, **switches})
        except TemplateLimitError as error:
            raise SmolError(f"The model's chat template {error}. Use --raw to complete text without it.") from error
        except SmolError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way that Python can.
            raise SmolError(
                f"The model's chat template failed ({type(error).__name__}: {error}). "
                "Use --raw to complete text without it."
            ) from error

    @cached_property
    def _template(self) -> MeteredTemplate:
        """Compiled on first use, so that a broken template does not get in the way of raw completion."""
        return MeteredTemplate(self.source)


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _refuse(reason: object) -> NoReturn:
    raise SmolError(
        f"The model's chat template refused the conversation: {str(reason).rstrip('.')}. "
        "Change the messages or the system prompt, or use --raw."
    )
