"""A corpus of any size, as stretches of tokens that a model can take one at a time."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..errors import InputError
from ..support.selection import plain
from ..text.prompts import Continuation, Prompt, TextSide, content_of
from ..text.tokens import Vocabulary
from .corpus import Texts, corpus_of
from .prompts import OVERRIDES, naming_origin, resolve

# A tokenizer takes a hundred bytes for each.
CHARACTERS_AT_ONCE = 20_000
# A later stretch of a long text begins with this share of the one before, as its context.
OVERLAP = 1 / 8


class Stretch(NamedTuple):
    """Of the text with this number. Its ids before ``first_new`` were in the stretch before.

    An index of its ids, plus ``shift``, is the position in the whole text. A BOS that was added
    to a later stretch has none.
    """

    text: int
    ids: list[int]
    first_new: int
    shift: int
    added_bos: bool = False


def documents_of(texts: Texts) -> Iterable[Any]:
    """One string, or a plain text file, is one document."""
    corpus = corpus_of(texts)
    if isinstance(corpus, str):
        return [corpus]
    if isinstance(corpus, Prompt | Mapping | Continuation) or not isinstance(corpus, Iterable):
        raise InputError("Give the texts as a list, or one as a string or a Path.")
    return corpus


def stretches_of(documents: Iterable[Any], model: TextSide, length: int) -> Iterator[Stretch]:
    """An empty text has none, but keeps its number."""
    for number, document in enumerate(documents):
        with naming_origin(document, f"Text {number}"):
            yield from _cut(number, _ids_of(document, model), model.vocabulary, length)


def _ids_of(document: Any, model: TextSide) -> Iterator[list[int]]:
    """A long string's come in chunks."""
    if isinstance(plain(document), int):
        raise InputError("Token ids need two axes, [text, token]. Put them in a list.")
    if isinstance(document, os.PathLike):
        raise InputError("A list holds texts, and this is a path. Give one Path, or its text.")
    text = content_of(document)
    has_options = isinstance(document, Prompt) and any(
        getattr(document, name) is not None for name in OVERRIDES
    )
    if not isinstance(text, str) or has_options:
        yield resolve(document, model, is_text=True).ids
        return
    vocabulary, before = model.vocabulary, ""
    for chunk in _chunks(text):
        yield (
            vocabulary.continuation(chunk, after=before)
            if before
            else vocabulary.require_known(vocabulary.encode(chunk))
        )
        before = chunk


def _chunks(text: str) -> Iterator[str]:
    """Each ends before the space between two words, where it can, so that no token is cut."""
    start = 0
    while start < len(text):
        stop = start + CHARACTERS_AT_ONCE
        if stop < len(text):
            spaces = (at for at in range(stop, start + 1, -1) if text[at] == " ")
            stop = next((at for at in spaces if not text[at - 1].isspace()), stop)
        yield text[start:stop]
        start = stop


def _cut(
    number: int, chunks: Iterable[list[int]], vocabulary: Vocabulary, length: int
) -> Iterator[Stretch]:
    """Every stretch starts with the BOS, if the text does."""
    overlap = int(OVERLAP * length)
    stretch = Stretch(number, [], 0, 0)
    start: list[int] = []
    for chunk in chunks:
        if not stretch.ids and chunk[:1] == [vocabulary.tokenizer.bos_token_id]:
            start = chunk[:1]
        stretch.ids.extend(chunk)
        while len(ids := stretch.ids) > length:
            yield stretch._replace(ids=ids[:length])
            dropped = length - overlap - len(start)
            kept = start + ids[length - overlap :]
            stretch = Stretch(
                number, kept, len(start) + overlap, stretch.shift + dropped, bool(start)
            )
    if len(stretch.ids) > stretch.first_new:
        yield stretch
