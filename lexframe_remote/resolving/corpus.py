"""Text for calibrations, lenses and studies, as sequences of token ids."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import TypeAlias

from ..datasets.prompt_files import read_corpus
from ..errors import InputError
from ..support.selection import plain, whole_number
from ..text.prompts import Array, PromptLike, TextSide
from ..text.tokens import MOST_CHARACTERS
from .prompts import resolve

# One long string, a list of them, a file, ids [sequence, token], or None for the bundled text.
Texts: TypeAlias = str | os.PathLike[str] | Iterable[PromptLike] | Array | None

SEQUENCE_LENGTH = 128
CALIBRATION_SEQUENCES = 256
# Enough characters for a token of any vocabulary, so that a large file is not tokenized whole.
CHARACTERS_PER_TOKEN = 16
MOST_TOKENS = 2**21


def bundled_text() -> str:
    """Paragraphs of every kind, dealt out in turn so that any first part is varied too."""
    files = sorted(resources.files("lexframe_remote.data").iterdir(), key=lambda file: file.name)
    pieces = []
    for file in (each for each in files if each.name.endswith(".txt")):
        documents = file.read_text(encoding="utf-8").split("\n%%\n")
        pieces += [
            ((i + 0.5) / len(documents), file.name, each) for i, each in enumerate(documents)
        ]
    return "\n\n".join(document.strip("\n") for _, _, document in sorted(pieces))


def corpus_of(texts: Texts) -> Texts:
    """With a file, or the bundled text, read."""
    if texts is None or isinstance(texts, os.PathLike):
        return bundled_text() if texts is None else read_corpus(texts)
    if isinstance(texts, str) and len(texts) < 255 and os.path.isfile(texts):
        raise InputError(f"{texts!r} names a file, but a string is text. Pass Path({texts!r}).")
    return texts


def sequences_of(
    texts: Texts,
    backend: TextSide,
    *,
    most: int | None = None,
    length: int | None = None,
    most_tokens: int = MOST_TOKENS,
) -> list[list[int]]:
    """At most ``most`` sequences. More than ``most_tokens`` in all are refused.

    None is the bundled text. It, a single string and a plain text file are one stream, cut into
    consecutive sequences. Each string of a list is cut on its own. Ids are used as given.
    """
    limit = backend.max_length
    length = whole_number(length or min(SEQUENCE_LENGTH, limit), "The sequence length", 2, limit)
    most = None if most is None else whole_number(most, "The number of sequences")
    texts = corpus_of(texts)
    sequences: list[list[int]] = []
    tokens, most_tokens = 0, min(most_tokens, MOST_TOKENS)
    for ids in itertools.islice(_sequences(texts, backend, length, most), most):
        sequences.append(ids)
        if (tokens := tokens + len(ids)) > most_tokens:
            raise InputError(
                f"The text has more than {most_tokens:,} tokens, the limit for this model and "
                "memory budget. Take its start with --sequences (sequences=); 256 is usual."
            )
    return sequences


def require_sequences(sequences: list[list[int]], needed: int, what: str, length: int) -> None:
    if len(sequences) < needed:
        raise InputError(
            f"{what} needs {needed} sequences of {length} tokens ({needed * length:,} tokens, "
            f"about {needed * length * 3 // 4:,} words), and the text gives {len(sequences)}. "
            "Give more text, or ask for fewer sequences."
        )


def _sequences(
    texts: Texts, backend: TextSide, length: int, most: int | None
) -> Iterator[list[int]]:
    if isinstance(texts, str):
        yield from (ids for ids in _cut(texts, backend, length, most) if len(ids) == length)
        return
    if not isinstance(plain(texts), Iterable):
        raise InputError("Give the text as a string, a list of strings, a Path or token ids.")
    for item in plain(texts):
        if isinstance(item, int):
            raise InputError("Token ids need two axes, [sequence, token]. Reshape them.")
        if isinstance(item, str):
            yield from _cut(item, backend, length, most)
        else:
            yield resolve(item, backend, is_text=True).ids


def _cut(text: str, backend: TextSide, length: int, most: int | None) -> Iterator[list[int]]:
    """Each sequence starts as a prompt does, with the tokenizer's BOS if it adds one."""
    vocabulary = backend.vocabulary
    bos = vocabulary.tokenizer.bos_token_id
    start = (
        [bos] if vocabulary.encode("a")[:1] == [bos] != vocabulary.encode("a", False)[:1] else []
    )
    step = length - len(start)
    piece = min(MOST_CHARACTERS, ((most or MOST_TOKENS) + 1) * length * CHARACTERS_PER_TOKEN)
    ids: list[int] = []
    for at in range(0, len(text), piece):
        ids += vocabulary.encode(text[at : at + piece], special=False)
        vocabulary.require_known(ids)
        whole = len(ids) - len(ids) % step
        yield from (start + ids[first : first + step] for first in range(0, whole, step))
        ids = ids[whole:]
    if ids:
        yield start + ids
