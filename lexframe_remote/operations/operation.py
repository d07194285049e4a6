"""What every call is: options that are checked once, then a check, a plan and a result a prompt."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeAlias, TypeVar

from ..backends.base import Returned
from ..fitting.supply import Supplier
from ..resolving.edits import CompiledEdits
from ..resolving.prompts import Resolved, TokenSet
from ..resolving.sources import SourceFinder
from ..support.selection import listed
from .plan import Facts, Outcome, Plan

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


@dataclass(frozen=True)
class Checked:
    """A prompt that can be run, with the tokens that it tracks or targets.

    Its result will hold about ``numbers`` numbers.
    """

    resolved: Resolved
    tokens: list[TokenSet]
    numbers: int

    def sets(self) -> list[list[int]]:
        return [list(token.ids) for token in self.tokens]

    def facts(self) -> Facts:
        return {"first_of": tuple(token.first_of for token in self.tokens)}


Options = TypeVar("Options", bound="DataclassInstance")
Given = TypeVar("Given")
Entry = TypeVar("Entry", bound=Checked)
Result = TypeVar("Result")


class Operation(Generic[Options, Given, Entry, Returned, Result]):
    """A subclass gives ``check``, ``plan`` and ``assemble``. The runner does the rest.

    ``Given`` is the call's first argument, which is mostly a prompt, and ``Returned`` its program's
    answer. Stored jobs name its ``kind``, so none can be renamed.
    """

    kind: ClassVar[str]
    title: ClassVar[str] = ""  # of its progress
    # A stream holds no more of its results' numbers at once.
    window_numbers: ClassVar = {"local": 10**7, "remote": 10**7}
    results_each = 1  # for each prompt
    is_streamed = False  # whether its prompts run window by window
    _by_kind: ClassVar[dict[str, type[AnyOperation]]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "kind" in vars(cls):
            Operation._by_kind[cls.kind] = cls

    def __init__(self, supplier: Supplier, options: Options) -> None:
        self.supplier, self.backend = supplier, supplier.backend
        self.sources = SourceFinder(self.backend)
        given = {each.name: getattr(options, each.name) for each in fields(options)}
        # An iterator would serve only the first prompt.
        lists = {
            name: listed(value, f"values of {name}")
            for name, value in given.items()
            if isinstance(value, Iterator)
        }
        self.options = replace(options, **lists)
        self.check_options(self.options)

    def check_options(self, options: Options) -> None:
        """Refuse what no prompt could make right, and keep what all prompts share."""

    def check(self, given: Given) -> Entry:
        """Refuse a bad prompt, before the model runs."""
        raise NotImplementedError

    def check_nth(self, given: Given, index: int) -> Entry:
        """One of many prompts, for an operation to which its place among them matters."""
        return self.check(given)

    def in_turns(self, entries: list[Entry]) -> Iterator[list[Entry]]:
        """What a stream runs at once, for an operation whose one prompt may be long work."""
        return iter([entries])

    def plan(self, entries: list[Entry]) -> Plan[Returned]:
        raise NotImplementedError

    @staticmethod
    def assemble(outcome: Outcome[Returned]) -> list[Result]:
        """A result for each entry, or as many for each. It may run where there is no model."""
        raise NotImplementedError

    @staticmethod
    def gathered(results: list[Result]) -> Any:
        """What the call on many prompts gives."""
        return results


class Compound(Operation[Options, Given, Entry, None, Result]):
    """It runs other operations, of which each needs the last one's results. So it is no job."""

    def combined(self, entries: list[Entry]) -> list[Result]:
        raise NotImplementedError


AnyOperation: TypeAlias = Operation[Any, Any, Any, Any, Any]


def operation_of(kind: str) -> type[AnyOperation]:
    """The one that a stored job names."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f".{module.name}", __package__)
    return Operation._by_kind[kind.removesuffix("_many")]


def facts_of_edits(edits: CompiledEdits) -> Facts:
    return {"edits": edits.descriptions, "experiment": edits.experiment()}
