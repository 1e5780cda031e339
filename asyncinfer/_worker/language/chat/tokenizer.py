"""A model's tokenizer and chat template, read from the files that Hugging Face's models have.

The template comes with the model, so it runs in Jinja's sandbox. The messages may come from a
player, so nothing in them may become a control token, such as the one that ends a turn. Where a
message spells one, a marker called a seam is put inside it. The text on each side of a seam is
tokenized separately, so the control token comes out as ordinary text.
"""

import functools
import json
import re
from array import array
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import llguidance
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...._vocabulary.errors import InputError, ModelError
from ..configs import end_tokens

_SEAM, _CURSOR = "\ufdd0", "\ufdd1"
"""Markers, from the code points that Unicode keeps for a program's own use.

No token reaches across a seam. The cursor stands for the words of a message not yet written.
"""
_COUNTS_KEPT = 1 << 14
"""How many messages' token counts are cached. Each turn counts every message of its chat."""


class ChatTokenizer:
    def __init__(self, folders: Sequence[Path], beside: Sequence[Path], vocabulary: int) -> None:
        """Load from the first of `folders` with a tokenizer. `beside` are the model's folders."""
        folder = next((f for f in folders if (f / "tokenizer.json").is_file()), None)
        if folder is None:
            raise ModelError(
                f"there is no tokenizer.json in {folders[0]}; give chat(tokenizer=) the folder "
                "that has the model's tokenizer.json and tokenizer_config.json"
            )
        self._path, self._vocabulary = folder / "tokenizer.json", vocabulary
        try:
            config = _read_json(folder / "tokenizer_config.json")
            self._named = _named_tokens(_read_json(folder / "special_tokens_map.json") | config)
            self._template = _environment().from_string(source := _template_source(folder, config))
            editable = tokenizers.Tokenizer.from_file(self._path)
            editable.padding = editable.truncation = None
            self._tokenizer = editable.compile()
        except jinja2.TemplateSyntaxError as error:
            where = f"line {error.lineno} of the chat template in {folder}"
            raise ModelError(f"{where} cannot be read: {error}") from None
        except (OSError, ValueError) as error:
            raise ModelError(f"the tokenizer in {folder} cannot be read: {error}") from None
        if (size := self._tokenizer.get_vocab_size(False)) > vocabulary:
            raise ModelError(
                f"the tokenizer in {folder} has {size:,} tokens, but the model knows "
                f"{vocabulary:,}; is it this model's own?"
            )
        named_end = self._tokenizer.token_to_id(self._named.get("eos_token", _SEAM))
        stated = named_end, *end_tokens([folder]), *end_tokens(beside)
        self.ends = sorted({t for t in stated if t is not None and 0 <= t < vocabulary})
        """The tokens that end a turn."""
        if not self.ends:
            raise ModelError(f"no file in {folder} has an eos_token, so a turn would never end")
        # Some models' markup, such as Qwen's <tool_call>, is not declared special.
        self._controls = [
            token.content
            for token in self._tokenizer.added_tokens.values()
            if token.special or (token.content.strip() and token.content in source)
        ]
        self._control = re.compile(f"(?={_any_of(self._controls)})(.)", re.S)
        self._control_start = re.compile(f"({_any_of([c[0] for c in self._controls])})")
        # The special tokens that are matched after normalisation. Other letters could turn into one
        # of these, which a seam would not prevent.
        self._disguisable = {
            number
            for number, token in self._tokenizer.added_tokens.items()
            if token.special and token.normalized and token.content != self._named.get("unk_token")
        }
        self.count = functools.lru_cache(_COUNTS_KEPT)(self._count)

    def prompt(self, messages: Sequence[tuple[str, str]]) -> array[int]:
        """The tokens after which the model answers the last message."""
        return self._encode(self._render_plainly(messages, []))

    def opening(self, messages: Sequence[tuple[str, str]]) -> array[int]:
        """Return the start of the next prompt, up to where the next user message's words begin."""
        text = self._render_plainly(messages, [("user", _CURSOR)])
        return self._encode(text.partition(_CURSOR)[0])

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens))

    @functools.cached_property
    def for_grammars(self) -> llguidance.LLTokenizer:
        """The tokenizer in llguidance's form, with the control tokens renamed.

        Otherwise a choice that spells a control token would be generated as that token.
        """
        names = [json.dumps(c, ensure_ascii=a)[1:] for c in self._controls for a in (False, True)]
        source = re.sub(f'"(?={_any_of(names)})', f'"{_SEAM}', self._path.read_text("utf-8"))
        size = max(self._vocabulary, self._tokenizer.get_vocab_size())
        try:
            return llguidance.LLTokenizer(source, size, self.ends)
        except ValueError as error:
            raise ModelError(f"llguidance cannot use {self._path}: {error}") from None

    def _count(self, text: str) -> int:
        tokens = self._encode(_seamed(self._control, text))
        if not self._disguisable.isdisjoint(tokens):
            raise InputError("a message has letters that the tokenizer turns into a control token")
        return len(tokens)

    def _render_plainly(
        self, messages: Sequence[tuple[str, str]], ending: list[tuple[str, str]]
    ) -> str:
        """Render the template so that no text in `messages` becomes a control token.

        A template that cuts words out of a message could join the halves of a control token. A seam
        after every character that could start one prevents that, but changes innocent tokens too.
        So those seams are used only if they change the number of control tokens.
        """
        plain = [(role, _seamed(self._control, text)) for role, text in messages]
        cautious = [(role, _seamed(self._control_start, text)) for role, text in messages]
        text = self._render(plain + ending)
        safe_text = text if cautious == plain else self._render(cautious + ending)
        is_safe = len(self._control.findall(text)) == len(self._control.findall(safe_text))
        return text if is_safe else safe_text

    def _render(self, messages: Sequence[tuple[str, str]]) -> str:
        try:
            return self._template.render(
                self._named,
                messages=[{"role": role, "content": content} for role, content in messages],
                add_generation_prompt=True,
                enable_thinking=False,
                tools=None,
                documents=None,
            )
        except jinja2.exceptions.SecurityError as error:
            raise ModelError(f"the model's chat template is not safe to run: {error}") from None
        except jinja2.TemplateError as error:
            raise InputError(f"the model's chat template refuses these messages: {error}") from None

    def _encode(self, text: str) -> array[int]:
        tokens = array("i")
        for part in text.split(_SEAM):
            tokens.extend(self._tokenizer.encode(part, add_special_tokens=False).ids)
        return tokens


def _seamed(pattern: re.Pattern[str], text: str) -> str:
    """With a seam after each character that the pattern finds."""
    return pattern.sub(rf"\1{_SEAM}", text.replace(_CURSOR, ""))


def _any_of(texts: list[str]) -> str:
    """A pattern, which matches nothing if there are none."""
    return "|".join(map(re.escape, dict.fromkeys(texts))) or "(?!)"


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Return the special tokens that templates refer to by name, such as `bos_token`."""
    texts = {key: v.get("content") if type(v) is dict else v for key, v in config.items()}
    return {
        key: text for key, text in texts.items() if key.endswith("_token") and type(text) is str
    }


def _template_source(folder: Path, config: dict[str, Any]) -> str:
    source = config.get("chat_template")
    if (path := folder / "chat_template.jinja").is_file():
        source = path.read_text(encoding="utf-8")
    elif type(source) is list:
        source = {each["name"]: each["template"] for each in source}.get("default")
    if type(source) is not str:
        raise ModelError(
            f"the tokenizer in {folder} has no chat template, as is usual for a model that was not "
            "tuned to chat; use generator(), or put a chat_template.jinja there"
        )
    # transformers' own tag only marks the assistant's words for training.
    source = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", source)
    return re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", source)


def _environment() -> jinja2.Environment:
    """Make a Jinja sandbox with the settings and functions that transformers gives a template."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment
