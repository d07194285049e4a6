"""What the page asks of the tokenizer. None of it waits for the model's work."""

from __future__ import annotations

import heapq
import json
import re
from functools import cached_property, lru_cache
from typing import Any

from ..backends.base import Backend
from ..errors import InputError
from ..resolving.prompts import resolve
from ..support.records import JsonObject
from ..text.answers import Answer
from ..text.positions import common_start
from ..text.prompts import PromptLike, is_chat
from ..views.text import GLYPHS, labels_of, pieces_of, visible

MOST_MATCHES, LONGEST_SEARCH = 12, 200
UNSPELT = str.maketrans({glyph: character for character, glyph in GLYPHS.items()})
# No message starts or ends with it, so its tokens differ from every message's.
STAND_IN = "\u241f"


class Speller:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.vocabulary = backend, backend.vocabulary
        self._turns = lru_cache(4)(self._find_turns)

    def tokenize(self, prompt: PromptLike, written: list[int] | None = None) -> JsonObject:
        """Of a prompt and what was written after it. The first ``typed`` tokens are the prompt's.

        ``turns`` has the start and the stop of each message of a chat.
        """
        found = typed = self.backend.tokenize(prompt)
        if written:
            found = self.backend.tokenize(followed_by(typed.ids.tolist(), written))
        return found.to_json() | {
            "shown": labels_of(found.tokens),
            "pieces": pieces_of(found.tokens),
            "typed": len(typed),
            "ended": int(found.ids[-1]) in self.stop_ids,
            "turns": self._turns(json.dumps(prompt, default=str)) if is_chat(prompt) else [],
        }

    def search(self, text: str, prompt: PromptLike | None = None) -> JsonObject:
        """The tokens that a text may mean, which is in the page's spelling or not, or is "#id".

        ``exact`` is spelt just so, ``spaced`` has a space before that, and ``matches`` hold it.
        ``pieces`` are the tokens with which it would continue the prompt.
        """
        if not isinstance(text, str) or not 0 < len(text) <= LONGEST_SEARCH:
            raise InputError(
                f"A search is for text of 1 to {LONGEST_SEARCH} characters. Give that."
            )
        plain = text.translate(UNSPELT)
        exact = self._spelt(plain)
        if exact is None and (number := re.fullmatch(r"#([0-9]{1,9})", text)):
            exact = self.vocabulary.checked_id(int(number[1]))
        pieces = []
        if exact is None and plain.strip():
            pieces = resolve(prompt or "\n", self.backend).answer_ids(Answer(plain))[1]
        return {
            "exact": self._named(exact),
            "spaced": None if plain[0].isspace() else self._named(self._spelt(f" {plain}")),
            "pieces": list(map(self._named, pieces)),
            "matches": list(map(self._named, self._holding(visible(plain).casefold()))),
        }

    @cached_property
    def stop_ids(self) -> list[int]:
        """They are asked of the model once, when it is loaded."""
        return self.backend.stop_ids()

    @cached_property
    def _spellings(self) -> list[str]:
        return [visible(self.vocabulary.text(token)) for token in range(self.vocabulary.size)]

    def _named(self, token: int | None) -> JsonObject | None:
        return None if token is None else {"id": token, "name": self._spellings[token]}

    def _spelt(self, text: str) -> int | None:
        """Where several tokens look alike, the one that the tokenizer makes of the text."""
        wanted = visible(text)
        alike = [token for token, each in enumerate(self._spellings) if each == wanted]
        usual = self.vocabulary.single(text)
        return usual if usual in alike else next(iter(alike), None)

    def _holding(self, wanted: str) -> list[int]:
        """Those that start with it first, and then the shortest."""

        def place(token: int) -> tuple[bool, int]:
            word = self._spellings[token].casefold().removeprefix(GLYPHS[" "])
            return not word.startswith(wanted.removeprefix(GLYPHS[" "])), len(word)

        found = (token for token, each in enumerate(self._spellings) if wanted in each.casefold())
        return heapq.nsmallest(MOST_MATCHES, found, key=place)

    def _find_turns(self, chat: str) -> list[tuple[int, int]]:
        """A message's tokens are those that change when it is replaced, whatever the template."""
        messages = json.loads(chat)
        ids, turns = self.backend.tokenize(messages).ids.tolist(), []
        for index, message in enumerate(messages):
            other = [*messages[:index], message | {"content": STAND_IN}, *messages[index + 1 :]]
            others = self.vocabulary.encode(self.vocabulary.render_chat(other, {}), special=False)
            start = common_start(ids, others)
            end = common_start(ids[start:][::-1], others[start:][::-1])
            turns.append((start, len(ids) - end))
        return turns


def followed_by(ids: list[int], written: Any) -> list[int]:
    if not isinstance(written, list):
        raise InputError("A prompt is continued by a list of token ids. Give one.")
    return ids + written
