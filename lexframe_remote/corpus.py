"""Text for calibrations, lenses and studies, as sequences of token ids."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import Any

from .errors import InputError
from .inputs.prompt_files import read_corpus
from .selection import plain, whole_number
from .subjects.base import Subject

SEQUENCE_LENGTH = 128
CALIBRATION_SEQUENCES = 256
# Enough characters for a token of any vocabulary, so that a large file is not tokenized whole.
CHARACTERS_PER_TOKEN = 16


def bundled_text() -> str:
    """Paragraphs of every kind, dealt out in turn so that any first part is varied too."""
    files = sorted(resources.files("lexframe_remote.data").iterdir(), key=lambda file: file.name)
    pieces = []
    for file in (own for own in files if own.name.endswith(".txt")):
        documents = file.read_text(encoding="utf-8").split("\n%%\n")
        pieces += [((i + 0.5) / len(documents), file.name, own) for i, own in enumerate(documents)]
    return "\n\n".join(document.strip("\n") for _, _, document in sorted(pieces))


def sequences_of(
    texts: Any, subject: Subject, *, most: int | None = None, length: int | None = None
) -> list[list[int]]:
    """At most ``most`` sequences.

    None is the bundled text. It, a single string and a plain text file are one stream, cut into
    consecutive sequences. Each string of a list is cut on its own. Ids are used as given.
    """
    limit = subject.architecture["max_length"]
    length = whole_number(length or min(SEQUENCE_LENGTH, limit), "The sequence length", 2, limit)
    most = None if most is None else whole_number(most, "The number of sequences")
    if texts is None or isinstance(texts, os.PathLike):
        texts = bundled_text() if texts is None else read_corpus(texts)
    elif isinstance(texts, str) and len(texts) < 255 and os.path.isfile(texts):
        raise InputError(f"{texts!r} names a file, but a string is text. Pass Path({texts!r}).")
    if isinstance(texts, str):
        return list(_cut(texts, subject, length, most, whole_only=True))
    if not isinstance(plain(texts), Iterable):
        raise InputError("Give the text as a string, a list of strings, a Path or token ids.")

    sequences: list[list[int]] = []
    for item in plain(texts):
        left = None if most is None else most - len(sequences)
        if left == 0:
            break
        if isinstance(item, str):
            sequences += _cut(item, subject, length, left, whole_only=False)
        elif isinstance(item, int):
            raise InputError("Token ids need two axes, [sequence, token]. Reshape them.")
        else:
            sequences.append(subject.tokenize(item).ids.tolist())
    return sequences


def require_sequences(sequences: list[list[int]], needed: int, what: str, length: int) -> None:
    if len(sequences) < needed:
        raise InputError(
            f"{what} needs {needed} sequences of {length} tokens ({needed * length:,} tokens, "
            f"about {needed * length * 3 // 4:,} words), and the text gives {len(sequences)}. "
            "Give more text, or ask for fewer sequences."
        )


def _cut(
    text: str, subject: Subject, length: int, most: int | None, whole_only: bool
) -> Iterator[list[int]]:
    """Each sequence starts as a prompt does, with the tokenizer's BOS if it adds one."""
    vocabulary = subject.vocabulary
    bos = vocabulary.tokenizer.bos_token_id
    start = (
        [bos] if vocabulary.encode("a")[:1] == [bos] != vocabulary.encode("a", False)[:1] else []
    )
    step = length - len(start)
    enough = None if most is None else (most + 1) * length * CHARACTERS_PER_TOKEN
    ids = vocabulary.encode(text[:enough], special=False)
    if most is not None and len(text) > (enough or 0) and len(ids) < (most + 1) * step:
        ids = vocabulary.encode(text, special=False)
    if ids:
        vocabulary.checked_id(max(ids))
    for at in range(0, len(ids) - (step - 1 if whole_only else 0), step)[:most]:
        yield start + ids[at : at + step]
