"""An answer as the continuation of its prompt: with a space where running text has one."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import KW_ONLY, dataclass

from ..errors import InputError
from ..support.records import storable

UNSPACED_SCRIPTS = (
    "CJK",
    "IDEOGRAPHIC",
    "FULLWIDTH",
    "HALFWIDTH",
    "HIRAGANA",
    "KATAKANA",
    "THAI",
    "LAO",
    "KHMER",
    "MYANMAR",
    "TIBETAN",
)
QUOTES = "\"'`“”‘’«»‹›"
# As in "well-", "and/", "2+2=", "costs $" and "l'".
JOINS_THE_NEXT_WORD = re.compile(r"(\S[-/=+*_—]|(^|\s)[$£€¥#@¿¡]|\b[^\W\d]['’])$")
# As in "(see", "-3", "#1" and an opening quote. Any other punctuation clings to the word before.
OPENS_A_WORD = re.compile(r'[(\[{"“‘«„¿¡#@]\S|-\d|& ')


@storable
@dataclass(frozen=True)
class Answer:
    """Text that continues a prompt, and stands for its first token there.

    Unless ``as_typed``, it loses stray spaces, and gets one in front where running text has one.
    """

    text: str
    _: KW_ONLY
    as_typed: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text:
            raise InputError(f"An answer is text, not {self.text!r}. Give at least one character.")


def trimmed(answer: str) -> str:
    """Without stray spaces. One in front is meant, and so is an answer of newlines alone."""
    if not (word := answer.strip()):
        return "".join(each for each in answer if each == "\n")
    return answer[: answer.index(word)][-1:] + word


def needs_space(before: str, answer: str) -> bool:
    if not before or before[-1].isspace() or answer[0].isspace() or _ends_open(before):
        return False
    if unicodedata.category(answer[0]).startswith("P") and not OPENS_A_WORD.match(answer):
        return False
    if before[-1].isdecimal() and answer[0].isdecimal():  # as in 18|40
        return False
    last_letter = next((each for each in reversed(before) if each.isalpha()), " ")
    is_unspaced = _is_unspaced(before[-1]) or (
        _is_unspaced(last_letter) and _is_unspaced(answer[0])
    )
    return not is_unspaced and not JOINS_THE_NEXT_WORD.search(before[-3:])


def _ends_open(text: str) -> bool:
    """With an opening bracket or quote. Which way a quote faces differs between languages."""
    if text[-1] not in QUOTES:
        return unicodedata.category(text[-1]) == "Ps"
    rest = text.rstrip(QUOTES)
    is_unpaired = text[-1] in '"`' and text.count(text[-1]) % 2 == 1 and not rest[-1:].isalnum()
    return not rest or rest[-1].isspace() or _ends_open(rest) or is_unpaired


def _is_unspaced(character: str) -> bool:
    return unicodedata.name(character, "").startswith(UNSPACED_SCRIPTS)
