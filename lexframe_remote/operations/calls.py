"""Turn an operation into a frame's methods, whose options ``help``, editors and mypy can see."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, Protocol, TypeVar

from ..backends.base import Returned
from ..errors import UnknownOption
from ..fitting.supply import Supplier
from ..resolving.prompts import naming_origin
from . import runner
from .operation import AnyOperation, Checked, Entry, Given, Operation, Options, Result
from .streams import Prompts

Rest = ParamSpec("Rest")
First = TypeVar("First", contravariant=True)
Gives = TypeVar("Gives", covariant=True)


class HasSupplier(Protocol):
    _supplier: Supplier


class Bound(Protocol[First, Rest, Gives]):
    def __call__(self, first: First, /, *more: Rest.args, **options: Rest.kwargs) -> Gives: ...


class FrameMethod(Protocol[First, Rest, Gives]):
    def __get__(self, frame: HasSupplier, owner: type) -> Bound[First, Rest, Gives]: ...


@dataclass(frozen=True)
class Call:
    """One of a frame's methods. ``first`` names the argument that is not an option.

    The option ``leading``, if there is one, stands before it.
    """

    operation: type[AnyOperation]
    options: Callable[..., Any]
    first: str
    is_many: bool
    leading: str | None = None

    def signature(self) -> inspect.Signature:
        """Without ``self``. A call on many prompts takes what is optional by name alone."""
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        options = list(inspect.signature(self.options).parameters.values())
        if self.is_many:
            options = [
                each if each.default is each.empty else each.replace(kind=each.KEYWORD_ONLY)
                for each in options
            ]
        before = [each for each in options if each.name == self.leading]
        after = [each for each in options if each.name != self.leading]
        return inspect.Signature([*before, inspect.Parameter(self.first, kind), *after])

    def opened(self, name: str, supplier: Supplier, options: Mapping[str, Any]) -> AnyOperation:
        self._refuse_unknown(name, options)
        return self.operation(supplier, self.options(**options))

    def checked(
        self, name: str, supplier: Supplier, arguments: Iterable[Any], named: Mapping[str, Any]
    ) -> tuple[AnyOperation, list[Checked]]:
        self._refuse_unknown(name, named.keys() - {self.first})
        options = self.signature().bind(*arguments, **named).arguments
        given = options.pop(self.first)
        operation = self.opened(name, supplier, options)
        if self.is_many:
            return operation, Prompts(operation, given).entries()
        with naming_origin(given):
            return operation, [operation.check(given)]

    def _refuse_unknown(self, name: str, options: Iterable[str]) -> None:
        known = inspect.signature(self.options).parameters
        for option in options - known.keys():
            raise UnknownOption(f"{name} has no option {option!r}. Choose from {', '.join(known)}.")


def one(
    options: Callable[Rest, Options],
    operation: type[Operation[Options, Given, Entry, Returned, Result]],
    first: str = "prompt",
) -> FrameMethod[Given, Rest, Result]:
    """The method for one prompt. Its help is the docstring of its options."""
    return _Named(Call(operation, options, first, is_many=False))


def many(
    options: Callable[Rest, Options],
    operation: type[Operation[Options, Given, Entry, Returned, Result]],
) -> FrameMethod[Iterable[Given], Rest, list[Result]]:
    """The method for a list of prompts, which run in batches."""
    return _Named(Call(operation, options, "prompts", is_many=True))


def as_arrays(
    options: Callable[Rest, Options],
    operation: type[Operation[Options, Given, Entry, Returned, Result]],
) -> FrameMethod[Iterable[Given], Rest, Any]:
    """The method for a list of prompts, where the operation gathers their results into arrays."""
    return _Named(Call(operation, options, "prompts", is_many=True))


def beside_another(
    options: Callable[..., Options],
    operation: type[Operation[Options, Given, Entry, Returned, Result]],
    is_many: bool = False,
) -> FrameMethod[HasSupplier, ..., Any]:
    """A method that takes the ``other`` frame first, and then one prompt or a list."""
    return _Named(Call(operation, options, "prompts" if is_many else "prompt", is_many, "other"))


def calls_of(frame_class: type) -> dict[str, Call]:
    members = inspect.getmembers(frame_class)
    return {name: member.call for name, member in members if hasattr(member, "call")}


class _Named(Generic[First, Rest, Gives]):
    """Once it learns its name in the class, it puts a plain function in its own place."""

    def __init__(self, call: Call) -> None:
        self.call = call

    def __get__(self, frame: HasSupplier, owner: type) -> Bound[First, Rest, Gives]:
        raise AssertionError("it was replaced when its class was made")

    def __set_name__(self, owner: type, name: str) -> None:
        call = self.call

        def method(self: HasSupplier, /, *arguments: Any, **named: Any) -> Any:
            with self._supplier.backend.turn():
                operation, entries = call.checked(name, self._supplier, arguments, named)
                results = runner.run(operation, entries, call.is_many)
            return operation.gathered(results) if call.is_many else results[0]

        own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        signature = inspect.Signature([own, *call.signature().parameters.values()])
        vars(method).update(__signature__=signature, call=call)
        method.__name__, method.__qualname__ = name, f"{owner.__name__}.{name}"
        method.__doc__ = inspect.getdoc(call.options)
        if name.endswith("_many"):
            single = name.removesuffix("_many")
            method.__doc__ = f"``{single}`` for each prompt, in batches.\n\n{method.__doc__}"
        setattr(owner, name, method)
