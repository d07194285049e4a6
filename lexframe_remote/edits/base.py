"""What every kind of edit knows of itself: its steps, its identity and its description."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any, ClassVar, Self, TypeAlias

from ..engine.edits.steps import Step
from ..errors import InputError
from ..support.components import head_name, neuron_name
from ..support.records import spelt_out
from ..support.selection import listed, plain
from ..support.storage import digest
from ..text.positions import Positions
from ..text.prompts import PromptLike
from .description import OWN, Description
from .extent import Extent


class Declared:
    """A kind of edit is a frozen dataclass that gives ``steps``. The rest follows from that."""

    KINDS: ClassVar[dict[str, type[Declared]]] = {}
    # The fields that may differ among the prompts of one experiment.
    BY_PROMPT: ClassVar[tuple[str, ...]] = ("position",)

    def __init_subclass__(cls) -> None:
        if "steps" in vars(cls):
            Declared.KINDS[cls.__name__] = cls

    def steps(self, extent: Extent) -> list[Step]:
        """Checked against one text and one model. The steps say what the edit needs of them."""
        raise NotImplementedError

    def identity(self) -> str:
        """A digest of all that the edit was given. A stopped run resumes only if it is equal."""
        return digest([type(self).__name__, spelt_out(vars(self))])

    def experiment(self, step: Step) -> dict[str, Any]:
        """What one of its steps has in common with those of the same experiment on other prompts.

        Results store a digest of it, and are averaged with later ones, so it cannot change.
        """
        place = {"layer": step.at["layer"], "part": step.at["part"], "head": step.at["head"]}
        own = {
            name: value for name, value in vars(step).items() if name not in ("at", *step.by_prompt)
        }
        return {"kind": step.kind, "place": place, "sequence": 0, **own}

    def described(self) -> Description:
        text = self.text()
        notes = ", ".join(self.notes())
        return Description(text, f"{text}: {notes}" if notes else text, self.text(self.BY_PROMPT))

    def text(self, hidden: tuple[str, ...] = ()) -> str:
        """As it would be typed, but for the ``hidden`` fields."""
        shown = (f"{name}={OWN if name in hidden else text}" for name, text in self.shown().items())
        return f"{type(self).__name__}({', '.join(shown)})"

    def shown(self) -> dict[str, str]:
        """The fields of its text."""
        members = fields(self)  # type: ignore[arg-type]
        return {each.name: repr(getattr(self, each.name)) for each in members if each.repr}

    def notes(self) -> list[str]:
        """For a caption: where it acts, as papers name that."""
        layer, head, neuron = (getattr(self, name, None) for name in ("layer", "head", "neuron"))
        if not (isinstance(layer, int) and layer > 0):
            return []
        if isinstance(head, int):
            return [f"head {head_name(layer, head)}"]
        if isinstance(neuron := plain(neuron), int):
            return [f"neuron {neuron_name(layer, neuron)}"]
        return [f"block {layer - 1}"]

    def positions_named(self) -> list[Positions]:
        return [
            getattr(self, name)
            for name in ("position", "sources")
            if getattr(self, name, None) is not None
        ]

    def lacks_source(self) -> bool:
        """Whether it takes the source of the prompt that it is for."""
        return False

    def with_source(self, source: PromptLike | None) -> Self:
        """For one that lacks a source."""
        return self


Edit: TypeAlias = Declared | Callable[[Any], Any]


def listed_edits(edits: Any) -> list[Edit]:
    if edits is None:
        return []
    found = listed(edits, "edits") if isinstance(edits, Iterable) else [edits]
    for edit in found:
        if isinstance(edit, type) or not (isinstance(edit, Declared) or callable(edit)):
            kinds = ", ".join(sorted(Declared.KINDS))
            raise InputError(f"{edit!r} is no edit. Give one of {kinds}, or a function.")
    return found


def describe_edit(edit: Edit) -> Description:
    if isinstance(edit, Declared):
        return edit.described()
    return Description(f"function {getattr(edit, '__qualname__', type(edit).__name__)}")


def positions_named(edit: Edit) -> list[Positions]:
    """A function may count from the end."""
    return edit.positions_named() if isinstance(edit, Declared) else [-1]


def lacks_source(edit: Edit) -> bool:
    return isinstance(edit, Declared) and edit.lacks_source()


def with_source(edits: list[Edit], source: PromptLike | None) -> list[Edit]:
    """The edits that have no source of their own take their prompt's."""
    return [
        edit.with_source(source) if isinstance(edit, Declared) and edit.lacks_source() else edit
        for edit in edits
    ]
