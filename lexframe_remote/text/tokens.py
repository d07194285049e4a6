"""Between text and token ids."""

from __future__ import annotations

import copy
import re
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ..errors import InputError, first_line
from ..support.selection import is_integer, plain
from .chat import shows_contents, template_arguments, with_text_content

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Token: TypeAlias = int | str

SENTENCEPIECE_SPACE = "▁"
# A tokenizer takes a hundred bytes of memory for each.
MOST_CHARACTERS = 2_000_000
# Enough of a prompt's end to decide how the text after it is cut.
CONTEXT_CHARACTERS = 200


@cache
def _byte_alphabet() -> dict[str, int]:
    """The byte that each character of a byte-level vocabulary stands for."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}


class Vocabulary:
    """``size`` is the model's, which may exceed the tokenizer's."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int) -> None:
        self.tokenizer = tokenizer
        self.size = size
        self._texts: dict[int, str] = {-1: ""}

    def copy_of_tokenizer(self) -> PreTrainedTokenizerBase:
        """For nnsight, which sets the padding. A deep copy of a large vocabulary is slow."""
        twin = copy.copy(self.tokenizer)
        for name, value in vars(twin).items():
            if isinstance(value, dict | list):
                vars(twin)[name] = copy.copy(value)
        return twin

    def text(self, token: int) -> str:
        """Decoded where whole, with escaped bytes where it is part of a character."""
        if token not in self._texts:
            self._texts[token] = self._bytes(token).decode("utf-8", "backslashreplace")
        return self._texts[token]

    def texts(self, ids: Any) -> np.ndarray:
        ids = np.asarray(ids)
        texts = [self.text(token) for token in ids.ravel().tolist()]
        return np.array(texts, dtype=object).reshape(ids.shape)

    def name_of(self, members: Iterable[int]) -> str:
        """Of a set of tokens."""
        return "|".join(map(self.text, members))

    def decode(self, ids: Iterable[int]) -> str:
        if self._spelling == "other":
            return str(self.tokenizer.decode(list(ids)))
        return b"".join(map(self._bytes, ids)).decode("utf-8", "backslashreplace")

    def encode(self, text: str, special: bool = True) -> list[int]:
        """With the tokenizer's own special tokens, once."""
        if len(text) > MOST_CHARACTERS:
            raise InputError(
                f"The text has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}. "
                "Shorten it."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"Character {error.start} of the text is not valid Unicode. Write it as UTF-8."
            ) from None
        ids = list(self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])
        bos = self.tokenizer.bos_token_id
        if special and ids[:2] == [bos, bos] and ids != self.encode(text, special=False):
            return ids[1:]
        return ids

    def continuation(self, text: str, after: str = "\n") -> list[int]:
        """The tokens of ``text`` within a longer one, where no tokenizer puts a space in front."""
        for before in (after[-CONTEXT_CHARACTERS:], "\n", "a", ""):
            start, whole = self.encode(before, False), self.encode(before + text, False)
            if whole[: len(start)] == start and len(whole) > len(start):
                return self.require_known(whole[len(start) :])
        raise InputError(f"{text!r} gives no token. Give other text, or a token's id.")

    def render_chat(self, messages: list[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
        """A last message from the assistant is a prefilled answer, which the model continues."""
        as_text = list(map(with_text_content, messages))
        if not self.tokenizer.chat_template:
            raise InputError(
                "This model has no chat template. Give plain text, or choose an instruction-tuned "
                "model such as smollm2-instruct."
            )
        variables = template_arguments(self.tokenizer.get_chat_template(), options)
        is_answer = messages[-1]["role"] == "assistant"

        def rendered(chat: list[Mapping[str, Any]]) -> str:
            text = self.tokenizer.apply_chat_template(
                [dict(message) for message in chat],
                tokenize=False,
                add_generation_prompt=not is_answer,
                continue_final_message=is_answer
                and bool(messages[-1].get("content") or not messages[-1].get("tool_calls")),
                **variables,
            )
            return str(text)

        if as_text != messages:  # only some templates know parts, or a message without content
            with suppress(Exception):
                if shows_contents(text := rendered(messages), messages):
                    return text
        try:
            return rendered(as_text)
        except Exception as error:
            raise InputError(
                f"The model's chat template refuses these messages: {first_line(error)}. "
                "Change their roles or order."
            ) from None

    @cached_property
    def turn_ends(self) -> list[int]:
        """For a model with a chat template: the token that it ends a reply with, and any text."""
        if not self.tokenizer.chat_template:
            return []
        ends = [self.tokenizer.eos_token_id]
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Goodbye"}]
        with suppress(Exception):  # a template may refuse any chat without options of its own
            text = str(self.tokenizer.apply_chat_template(chat, tokenize=False))
            after = self.encode(text.rpartition("Goodbye")[2].lstrip(" "), special=False)
            ends += [token for token in after[:2] if self.is_control(token)][:1]
        return [token for token in ends if token is not None and token < self.size]

    def checked_id(self, token: Any) -> int:
        if not is_integer(token) or not 0 <= token < self.size:
            raise InputError(f"{token!r} is no token id. Ids run from 0 to {self.size - 1}.")
        return int(token)

    def require_known(self, ids: list[int]) -> list[int]:
        """Of ids that the tokenizer gave."""
        if max(ids, default=0) >= self.size:
            raise InputError(
                f"The tokenizer is larger than the model: it has {len(self.tokenizer):,} tokens, "
                f"the model {self.size:,}, and {self.text(max(ids))!r} is among those too many. "
                "Use the model's own tokenizer, or resize its embeddings."
            )
        return ids

    def is_control(self, token: int) -> bool:
        """A marker such as the start of a turn, after which text begins anew."""
        added = self._added.get(int(token))
        return added is not None and (added.special or added.content.startswith(("<", "[")))

    @cached_property
    def is_word(self) -> np.ndarray:
        """[size]: tokens of letters, their marks and digits alone, after a space or without."""

        def holds(token: int) -> bool:
            text = self.text(token).removeprefix(" ")
            kinds = {unicodedata.category(character)[0] for character in text}
            return bool(kinds - {"M"}) and kinds <= set("LMN") and not self.is_control(token)

        return np.array([holds(token) for token in range(self.size)])

    def id_of(self, token: Token) -> int:
        if not isinstance(token, str):
            return self.checked_id(plain(token))
        found = self.single(token)
        if found is not None:
            return self.require_known([found])[0]
        pieces = self.encode(token, special=False)
        if pieces in ([], [self.tokenizer.unk_token_id]):
            raise InputError(f"{token!r} is not in the vocabulary. Give one token, or its id.")
        word = token.strip()
        cases = (word, word.capitalize(), word.lower())
        spellings = [space + case for case in cases for space in (" ", "")]
        single = next(
            (spelling for spelling in spellings if self.single(spelling) is not None), None
        )
        raise InputError(
            f"{token!r} is {len(pieces)} tokens: {', '.join(repr(self.text(i)) for i in pieces)}. "
            + (f"{single!r} is one token." if single else "Give one of them, usually the first.")
        )

    def spans(self, text: str, ids: list[int]) -> tuple[str, list[tuple[int, int]]]:
        """The prompt as the tokens spell it, and which of its characters each token touches."""
        if self._spelling == "other" and self.tokenizer.is_fast:
            for special in (True, False):
                found = self.tokenizer(
                    text, add_special_tokens=special, return_offsets_mapping=True
                )
                if found["input_ids"] == ids:
                    return text, found["offset_mapping"]
        pieces = [self._bytes(token) for token in ids]
        spelt = b"".join(pieces).decode("utf-8", "surrogateescape")
        sizes = [len(each.encode("utf-8", "surrogateescape")) for each in spelt]
        characters, tokens = np.cumsum([0, *sizes]), np.cumsum([0, *map(len, pieces)])
        starts = np.searchsorted(characters, tokens[:-1], side="right") - 1
        ends = np.searchsorted(characters, tokens[1:])
        return spelt, list(zip(starts.tolist(), ends.tolist(), strict=True))

    def single(self, text: str) -> int | None:
        """The one token that spells the text, if there is one."""
        unknown = self.tokenizer.unk_token_id if text != self.tokenizer.unk_token else None
        if self._spelling == "sentencepiece":  # encoding would put a space in front
            found = self.tokenizer.convert_tokens_to_ids(text.replace(" ", SENTENCEPIECE_SPACE))
            if found not in (None, unknown):
                return int(found)
        ids = self.encode(text, special=False)
        if len(ids) == 2 and self.text(ids[0]) == " " and self.text(ids[1]) == text:
            del ids[0]  # the tokenizer's own space
        return ids[0] if len(ids) == 1 and ids[0] != unknown else None

    @cached_property
    def _spelling(self) -> str:
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        decoder = repr(getattr(backend, "decoder", ""))
        if "ByteLevel" in decoder:
            return "bytes"
        is_sentencepiece = SENTENCEPIECE_SPACE in decoder or hasattr(self.tokenizer, "sp_model")
        return "sentencepiece" if is_sentencepiece else "other"

    @cached_property
    def _added(self) -> dict[int, Any]:
        return dict(self.tokenizer.added_tokens_decoder)

    def _bytes(self, token: int) -> bytes:
        piece = self.tokenizer.convert_ids_to_tokens(int(token))
        if piece is None:
            return f"<id {token}>".encode()
        if self._spelling == "sentencepiece":
            byte = re.fullmatch(r"<0x([0-9A-F]{2})>", piece)
            return (
                bytes.fromhex(byte[1]) if byte else piece.replace(SENTENCEPIECE_SPACE, " ").encode()
            )
        if self._spelling == "bytes" and token not in self._added:
            return bytes(_byte_alphabet()[character] for character in piece)
        return str(piece).encode()
