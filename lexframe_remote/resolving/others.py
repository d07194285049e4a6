"""A second model, whose states are compared with a frame's own or take their place."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property

from ..backends.base import Backend
from ..edits.model import count_of
from ..errors import InputError
from ..support.storage import digest
from ..text.tokens import Vocabulary


class OtherModel:
    """Both get the same token ids, so those must mean the same to them."""

    def __init__(self, ours: Backend, frame: object) -> None:
        if not isinstance(backend := getattr(frame, "_backend", None), Backend):
            raise InputError(
                f"The other model is given as {type(frame).__name__}. Give an lfr.LexFrame of it."
            )
        self.ours, self.backend = ours, backend
        self._require_equal("layers", lambda model: model.depth)
        self._require_equal("coordinates in a state", lambda model: model.width)
        self._require_equal("tokens in its vocabulary", lambda model: model.vocabulary.size)
        self._unshared = _unshared_tokens(ours.vocabulary, backend.vocabulary)
        # A tuned model may give a reserved token a name, which matters only where that is used.
        added = [each.vocabulary.tokenizer.added_tokens_decoder for each in (ours, backend)]
        self._require_shared(sorted(self._unshared - added[0].keys() - added[1].keys()))

    @cached_property
    def identity(self) -> str:
        """A digest of what it computes, at the time of this call."""
        return digest([self.backend.identity().key(), getattr(self.backend, "dtype", None)])

    def require_same_units(self, layer: int, unit: str) -> None:
        """``unit`` is "head" or "neuron"."""
        what = f"{unit}s in block {layer - 1}"
        self._require_equal(what, lambda model: count_of(model, layer, unit))

    def require_readable(self, ids: list[int]) -> None:
        self._require_shared(ids)
        for model in (each for each in (self.ours, self.backend) if len(ids) > each.max_length):
            raise InputError(
                f"The prompt has {len(ids)} tokens, and {model.title()} takes {model.max_length} "
                "at most. Shorten it."
            )

    def _require_equal(self, what: str, size_of: Callable[[Backend], int]) -> None:
        ours, theirs = size_of(self.ours), size_of(self.backend)
        if ours != theirs:
            raise InputError(
                f"{self.ours.title()} has {ours:,} {what}, and {self.backend.title()} has "
                f"{theirs:,}, so their states do not correspond. Give two models of one shape, "
                "such as a model and its fine-tune."
            )

    def _require_shared(self, ids: Iterable[int]) -> None:
        for token in (each for each in ids if each in self._unshared):
            ours, theirs = (each.vocabulary.text(token) for each in (self.ours, self.backend))
            raise InputError(
                f"The vocabularies differ: token {token} is {ours!r} in {self.ours.title()}, and "
                f"{theirs!r} in {self.backend.title()}. Give two models with one tokenizer."
            )


def _unshared_tokens(ours: Vocabulary, theirs: Vocabulary) -> set[int]:
    differing = ours.tokenizer.get_vocab().items() ^ theirs.tokenizer.get_vocab().items()
    return {token for _, token in differing if token < ours.size}
