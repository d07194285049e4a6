"""What to read, and from where: shared by `read` and `jobs submit`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lexframe_remote as lfr
from lexframe_remote import selection
from lexframe_remote.errors import InputError

from .options import ChatOptions, Layers, check_indices, parse_order

DEFAULT_TOP_K = 5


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
        list[str] | None, Option(help="Remove a write: 12, 12:mlp or 12:attention:3. Repeatable.")
    ] = None
    ablate_positions: Annotated[str, Option(help="Where to remove it.")] = "-1"
    propagate: Annotated[bool, Option("--propagate", help="Let the layer's MLP see it.")] = False

    def __post_init__(self) -> None:
        if self.order is None:
            self.chosen = selection.resolve_methods(
                selection.DEFAULT_METHODS if self.methods is None else self.methods
            )
        else:
            self.chosen = [selection.resolve_method(self.methods, parse_order(self.order))]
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
        try:
            layer, part, head = [*text.split(":"), None, None][: max(3, text.count(":") + 1)]
            numbers = int(layer or ""), None if head is None else int(head)
        except ValueError:
            raise InputError(
                f"Cannot read --ablate {text!r}. Write 12, 12:mlp, 12:attention or 12:attention:3."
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
    track_column: Annotated[str | None, Option(help="One with a token to follow in each.")] = None
    input_format: Annotated[str | None, Option(help="text, csv, tsv, json or jsonl.")] = None

    def prompts(self, typed: str | None, chat: ChatOptions, tracked: list[str]) -> list[Any]:
        if self.input is None:
            if self.column or self.track_column or self.input_format:
                raise InputError("--column, --track-column and --input-format need --input FILE.")
            if typed is None:
                raise InputError(
                    "No prompt is given. Give one in quotes, or --input FILE (- is stdin)."
                )
            return [chat.wrap(typed)]
        if typed is not None:
            raise InputError("Both a prompt and --input are given. Give one.")
        found = lfr.read_prompts(self.input, column=self.column, format=self.input_format)
        blank = {name: None for prompt in found for name in prompt.columns or {}}
        return [
            replace(
                prompt,
                text=chat.wrap(prompt.text),
                columns=blank | dict(prompt.columns or {}),
                track=[*tracked, *self._own_token(prompt)],
            )
            for prompt in found
        ]

    def _own_token(self, prompt: lfr.Prompt) -> list[Any]:
        from lexframe_remote.inputs.records import prompt_field

        if self.track_column is None:
            return []
        columns = prompt.columns or {}
        name = prompt_field(columns, self.track_column, str(prompt.origin))
        if name is None:
            raise InputError(
                f"{prompt.origin}: nothing is named {self.track_column!r}. Check --track-column."
            )
        return [] if columns[name] in ("", None) else [columns[name]]
