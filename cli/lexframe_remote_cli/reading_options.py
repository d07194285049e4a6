"""What to read, and from where: shared by `read` and `jobs submit`."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lexframe_remote as lfr
from lexframe_remote.errors import InputError, warn
from lexframe_remote.support import selection
from lexframe_remote.support.methods import DEFAULT_METHODS, resolve_method, resolve_methods

from .options import ChatOptions, Encoding, Layers, check_indices, parse_layer, parse_order

DEFAULT_TOP_K = 5
ANSWER_MODES = ("as-typed", "ids", "text")


@dataclass
class ReadingOptions:
    methods: Annotated[str | None, Option(help="The default is logit,order0,order1.")] = None
    order: Annotated[str | None, Option(help="One order alone: 0, 1, 2, .. or inf.")] = None
    layers: Layers = None
    positions: Annotated[str, Option(help="Such as -1, 2:5 or all.")] = "-1"
    top_k: Annotated[int | None, Option(min=1, help="Tokens for each state (1; in files 5).")] = (
        None
    )
    track: Annotated[list[str] | None, Option(help="Follow this token. Repeatable.")] = None
    ablate: Annotated[
        list[str] | None, Option(help="Remove a write: 12, b11:mlp, or head 11.3. Repeatable.")
    ] = None
    ablate_positions: Annotated[str, Option(help="Where to remove it.")] = "-1"
    propagate: Annotated[bool, Option("--propagate", help="Let the layer's MLP see it.")] = False

    def __post_init__(self) -> None:
        if self.order is None:
            self.chosen = resolve_methods(DEFAULT_METHODS if self.methods is None else self.methods)
        else:
            self.chosen = [resolve_method(self.methods, parse_order(self.order))]
        check_indices(self.layers, "layer")
        check_indices(self.positions, "position")
        check_indices(self.ablate_positions, "position")
        self.edits = [self._ablation(text) for text in self.ablate or []]

    def keywords(self) -> dict[str, Any]:
        return {
            "methods": self.chosen,
            "layers": self.layers,
            "positions": self.positions,
            "top_k": self.top_k or DEFAULT_TOP_K,
            "track": self.track or [],
        }

    def _ablation(self, text: str) -> lfr.Ablate:
        spelt = re.sub(r"^b?([0-9]+)\.([0-9]+)$", r"b\1:attention:\2", text.strip())
        try:
            layer, part, head = [*spelt.split(":"), None, None][: max(3, spelt.count(":") + 1)]
            numbers = parse_layer(layer or ""), None if head is None else int(head)
        except ValueError:
            raise InputError(
                f"Cannot read --ablate {text!r}. Write 12, 12:mlp, 12:attention or 12:attention:3; "
                "b11 is that layer by its block, and 11.3 that head as papers name it."
            ) from None
        position = -1 if self.ablate_positions == "-1" else self.ablate_positions
        how: dict[str, Any] = {"position": position, "propagate": self.propagate}
        return lfr.Ablate(numbers[0], part or "layer", head=numbers[1], **how)


@dataclass
class InputOptions:
    input: Annotated[
        Path | None, Option(help="Prompts from text, CSV, TSV, JSON or JSON Lines; - is stdin.")
    ] = None
    column: Annotated[str | None, Option(help="The column or field that holds them.")] = None
    track_column: Annotated[str | None, Option(help="One with the answer to follow in each.")] = (
        None
    )
    input_format: Annotated[str | None, Option(help="text, csv, tsv, json or jsonl.")] = None
    encoding: Encoding = None
    answers: Annotated[
        str | None, Option(help="as-typed adds no space; ids or text says what numbers are.")
    ] = None

    def __post_init__(self) -> None:
        if self.answers is not None:
            selection.one_of(self.answers, ANSWER_MODES, "kind of answers")
            if self.track_column is None:
                raise InputError("--answers is about a column of answers. Give --track-column.")

    def prompts(self, typed: str | None, chat: ChatOptions, tracked: list[str]) -> list[Any]:
        if self.input is None:
            if self.column or self.track_column or self.input_format or self.encoding:
                raise InputError(
                    "--column, --track-column, --input-format and --encoding need --input FILE."
                )
            if typed is None:
                raise InputError(
                    "No prompt is given. Give one in quotes, or --input FILE (- is stdin)."
                )
            return [chat.prompt(typed)]
        if typed is not None:
            raise InputError("Both a prompt and --input are given. Give one.")
        found = lfr.read_prompts(
            self.input, column=self.column, format=self.input_format, encoding=self.encoding
        )
        blank = {name: None for prompt in found for name in prompt.columns or {}}
        return [
            replace(
                prompt,
                text=chat.wrap(prompt.text),
                columns=blank | dict(prompt.columns or {}),
                track=[*tracked, *self._answer(self._cell(prompt))],
                template_options=chat.template_options,
            )
            for prompt in found
        ]

    def warn_of_numbers(self, prompts: list[Any], frame: lfr.LexFrame) -> None:
        """A number may be an answer or a token's id, and only the user knows which."""
        if self.track_column is None or self.answers is not None:
            return
        filled = [(each, cell) for each in prompts if (cell := self._cell(each)) not in ("", None)]
        numbers = [(each, cell) for each, cell in filled if _whole_number(cell) is not None]
        as_ids = [(each, cell) for each, cell in numbers if type(cell) is int]
        for prompt, cell in (as_ids or numbers * (len(numbers) == len(filled)))[:1]:
            with suppress(InputError):  # it is past the vocabulary
                token = frame.tokenize([_whole_number(cell)]).tokens[0]
                how = "the id of the token" if as_ids else "text, not as the id of the token"
                warn(
                    f"{prompt.origin}: the answer {cell} is read as {how} {token!r}. "
                    "Settle it with --answers ids or --answers text."
                )

    def _answer(self, cell: Any) -> list[Any]:
        if cell in ("", None):
            return []
        is_id = self.answers == "ids" or (self.answers is None and type(cell) is int)
        if is_id and (number := _whole_number(cell)) is not None:
            return [number]
        if isinstance(cell, list | dict):
            return [cell]  # which is refused, with its line
        text = cell if isinstance(cell, str) else json.dumps(cell)
        return [lfr.Answer(text, as_typed=self.answers == "as-typed")]

    def _cell(self, prompt: lfr.Prompt) -> Any:
        from lexframe_remote.text.inputs.records import matching_fields

        if self.track_column is None:
            return None
        columns = prompt.columns or {}
        names = matching_fields(columns, self.track_column)
        if len(names) != 1:
            raise InputError(
                f"{prompt.origin}: --track-column {self.track_column!r} must name one column."
            )
        return columns[names[0]]


def _whole_number(cell: Any) -> int | None:
    """pandas writes ids as 5335.0 where their column has a gap."""
    found = re.fullmatch(r"([0-9]{1,12})(\.0)?", str(cell).strip())
    return int(found[1]) if found else None
