"""Where the prompts come from, and what a file's columns say about each."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from typer import Option

import lexframe_remote as lfr
from lexframe_remote.context import warn
from lexframe_remote.datasets.fields import NoSuchField, cell_of, cells_named
from lexframe_remote.errors import InputError
from lexframe_remote.support.selection import one_of

from .options import ChatOptions, Encoding

if TYPE_CHECKING:
    from lexframe_remote.text.positions import Positions
    from lexframe_remote.text.targets import Tracked


ANSWER_MODES = ("as-typed", "ids", "text")
CELL_OPTIONS = ("track_column", "target_column", "against_column", "source_column", "at_column")
ABOUT_ANSWERS = ("track_column", "target_column", "against_column", "answers", "any_spelling")
ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}
WITHOUT_A_FILE = ("input", "at", "any_spelling")


@dataclass
class InputOptions:
    HEADING: ClassVar = "Prompts from a file"

    input: Annotated[
        Path | None, Option(help="Prompts from text, CSV, TSV, JSON or JSON Lines; - is stdin.")
    ] = None
    column: Annotated[str | None, Option(help="The column or field that holds them.")] = None
    template: Annotated[
        str | None, Option(help='Make them from columns: "The capital of {subject} is".')
    ] = None
    template_column: Annotated[str | None, Option(help="One with such a template for each.")] = None
    track_column: Annotated[str | None, Option(help="One with the answer to follow in each.")] = (
        None
    )
    target_column: Annotated[str | None, Option(help="One with each target.")] = None
    against_column: Annotated[str | None, Option(help="One with what each is contrasted with.")] = (
        None
    )
    source_column: Annotated[str | None, Option(help="One with each source prompt.")] = None
    at: Annotated[str | None, Option(help="The position, as the last token of this text.")] = None
    at_column: Annotated[str | None, Option(help="One with that text for each prompt.")] = None
    input_format: Annotated[str | None, Option(help="text, csv, tsv, json or jsonl.")] = None
    encoding: Encoding = None
    answers: Annotated[
        str | None, Option(help="as-typed adds no space; ids or text says what numbers are.")
    ] = None
    any_spelling: Annotated[
        bool, Option("--any-spelling", help="Words count in any case, with a space or without.")
    ] = False
    trim: Annotated[bool, Option("--trim", help="Drop the spaces at each prompt's end.")] = False
    skip_bad_rows: Annotated[bool, Option("--skip-bad-rows", help="Warn of them, and go on.")] = (
        False
    )

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value and self.input is None and name not in WITHOUT_A_FILE:
                raise InputError(f"--{name.replace('_', '-')} is about a file. Give --input FILE.")
        if self.answers is not None:
            one_of(self.answers, ANSWER_MODES, "kind of answers")
            if not self._answer_columns():
                raise InputError("--answers is about a column of answers. Name one.")
        if self.at and self.at_column:
            raise InputError("Both --at and --at-column are given. Give one.")

    def token(self, text: str) -> str | lfr.Word:
        return lfr.Word(text) if self.any_spelling else text

    def positions(self, given: Positions | None, default: Positions) -> Positions:
        if given is not None and (self.at or self.at_column):
            raise InputError("Positions are given both by number and by name. Give them one way.")
        return lfr.At(self.at) if self.at else default if given is None else given

    def prompts(
        self,
        typed: str | None,
        chat: ChatOptions,
        tracked: list[Tracked],
        takes_sentences: bool = False,
    ) -> list[Any]:
        """With ``takes_sentences``, a file of answers without prompts gives None for each text."""
        if self.against_column and not self.target_column and not takes_sentences:
            raise InputError("--against-column needs targets to contrast. Give --target-column.")
        if self.input is None:
            if typed is None:
                raise InputError(
                    "No prompt is given. Give one in quotes, or --input FILE (- is stdin)."
                )
            return [chat.prompt(typed)]
        if typed is not None:
            raise InputError("Both a prompt and --input are given. Give one.")
        found = self._sentences() if takes_sentences else None
        found = found or self._rows(self.column)
        blank = {name: None for prompt in found for name in prompt.columns or {}}
        filled = [replace(each, columns=blank | dict(each.columns or {})) for each in found]
        columns = {name: column for name in CELL_OPTIONS if (column := getattr(self, name))}
        for column in columns.values():
            if not any(cells_named(each.columns, column) for each in filled):
                cell_of(filled[0].columns or {}, column, str(filled[0].origin))
        prompts = []
        for prompt in filled:
            cells = {name: self._cell(prompt, column) for name, column in columns.items()}
            try:
                prompts.append(self._completed(prompt, cells, chat, tracked))
            except InputError as error:
                if not self.skip_bad_rows:
                    raise InputError(f"{prompt.origin}: {error}") from None
                warn(f"Skipped {prompt.origin}: {error}")
        if not prompts:
            raise InputError("Every row was skipped. Mend the causes above.")
        return prompts

    def _rows(self, column: str | None) -> list[lfr.Prompt]:
        assert self.input is not None
        return lfr.read_prompts(
            self.input,
            column=column,
            format=self.input_format,
            encoding=self.encoding,
            template=self.template and unescaped(self.template),
            template_column=self.template_column,
            skip_bad_rows=self.skip_bad_rows,
        )

    def _sentences(self) -> list[lfr.Prompt] | None:
        """Pairs of whole sentences, where the file has no prompts, or its prompts are one side."""
        if not self.against_column or self.template or self.template_column:
            return None
        if self.target_column and self.column not in (None, self.target_column):
            return None
        if self.target_column and self.column is None and self._has_prompts():
            return None
        rows = self._rows(self.target_column or self.column)
        self.target_column = column = self.target_column or self.column or "prompt"
        return [
            replace(row, text=None, columns={column: row.text, **(row.columns or {})})
            for row in rows
        ]

    def _has_prompts(self) -> bool:
        if str(self.input) == "-":  # it can be read only once
            return True
        try:
            replace(self, skip_bad_rows=False)._rows(None)
        except InputError as error:
            return not isinstance(error, NoSuchField)
        return True

    def warn_of_numbers(self, prompts: list[Any], frame: lfr.LexFrame) -> None:
        """A number may be an answer or a token's id, and only the user knows which."""
        if self.answers is not None:
            return
        cells = [
            (each, self._cell(each, name)) for name in self._answer_columns() for each in prompts
        ]
        filled = [(each, cell) for each, cell in cells if not self._is_blank(cell)]
        numbers = [(each, cell) for each, cell in filled if _whole_number(cell) is not None]
        as_ids = [(each, cell) for each, cell in numbers if type(cell) is int]
        doubtful = as_ids or (numbers if len(numbers) == len(filled) else [])
        for prompt, cell in doubtful[:1]:
            with suppress(InputError):  # it is past the vocabulary
                token = frame.tokenize([int(float(cell))]).tokens[0]
                how = "the id of the token" if as_ids else "text, not as the id of the token"
                warn(
                    f"{prompt.origin}: the answer {cell} is read as {how} {token!r}. "
                    "Settle it with --answers ids or --answers text."
                )

    def _completed(
        self, prompt: lfr.Prompt, cells: dict[str, Any], chat: ChatOptions, tracked: list[Tracked]
    ) -> lfr.Prompt:
        for name, cell in cells.items():
            if self._is_blank(cell) and name != "track_column":
                raise InputError(
                    f"its {getattr(self, name)!r} is empty. Fill it in, or use --skip-bad-rows."
                )
        answers = {
            name: self._answer(cell)
            for name, cell in cells.items()
            if getattr(self, name) in self._answer_columns() and not self._is_blank(cell)
        }
        target = answers.get("target_column")
        source = cells.get("source_column")
        return replace(
            prompt,
            text=None if prompt.text is None else chat.wrap(self._trimmed(prompt.text)),
            track=[*tracked, answers["track_column"]] if "track_column" in answers else None,
            target=lfr.Contrast(answers["target_column"], answers["against_column"])
            if self.against_column
            else target,
            source=source and chat.prompt(self._trimmed(source)),
            positions=lfr.At(str(cells["at_column"]).strip()) if self.at_column else None,
            template_options=chat.template_options,
        )

    def _answer_columns(self) -> list[str]:
        return list(filter(None, [self.track_column, self.target_column, self.against_column]))

    def _is_blank(self, cell: Any) -> bool:
        if isinstance(cell, str) and self.answers != "as-typed":
            return not cell.strip() and "\n" not in cell
        return cell in ("", None, [])

    def _trimmed(self, text: Any) -> Any:
        return text.rstrip(" ") if self.trim and isinstance(text, str) else text

    def _answer(self, cell: Any) -> Tracked:
        """A JSON list is a set of answers."""
        if isinstance(cell, list):
            return lfr.AnyOf([self._answer(member) for member in cell])
        if isinstance(cell, dict):
            raise InputError("an object is no answer. Give text, a number or a list of them.")
        is_id = self.answers == "ids" or (self.answers is None and type(cell) is int)
        if is_id and (number := _whole_number(cell)) is not None:
            return number
        text = cell if isinstance(cell, str) else json.dumps(cell)
        return (
            lfr.Word(text)
            if self.any_spelling
            else lfr.Answer(text, as_typed=self.answers == "as-typed")
        )

    def _cell(self, prompt: lfr.Prompt, column: str) -> Any:
        """None where this row lacks a field that others have."""
        columns = prompt.columns or {}
        return (
            cell_of(columns, column, str(prompt.origin)) if cells_named(columns, column) else None
        )


def unescaped(typed: str) -> str:
    """A shell has no easy way to type a newline or a tab."""
    return re.sub(r"\\([nt\\])", lambda found: ESCAPES[found[1]], typed)


def _whole_number(cell: Any) -> int | None:
    """pandas writes ids as 5335.0 where their column has a gap."""
    found = re.fullmatch(r"([0-9]{1,12})(\.0)?", str(cell).strip())
    return int(found[1]) if found else None
