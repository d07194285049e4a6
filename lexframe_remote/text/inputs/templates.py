"""Prompts made from a template and a row's columns."""

from __future__ import annotations

import string
from dataclasses import replace

from ...errors import InputError
from ..prompts import Prompt
from .records import Row, matching_fields

# What the field's data sets mean by a bare {}.
USUAL_FIELD = "subject"


class Template:
    """``{name}`` is that column, and ``{}`` the column that would otherwise hold the prompts."""

    def __init__(self, text: str) -> None:
        try:
            self.parts = [(literal, name) for literal, name, *_ in string.Formatter().parse(text)]
        except ValueError as error:
            raise InputError(
                f"Cannot read the template ({error}). Double a brace that is text."
            ) from None
        self.names = [name for _, name in self.parts if name is not None]
        if not self.names:
            raise InputError("The template names no column. Write one in braces, as {subject}.")

    def first_column(self, column: str | None) -> str | None:
        """By which a table's header is found."""
        return column or next(filter(None, self.names), None)

    def fill(self, prompt: Prompt, column: str | None) -> Row:
        """The prompt's text is that of ``column``, which is kept among its columns."""
        own = (column or USUAL_FIELD).rpartition(".")[2]
        columns, text = {own: prompt.text, **(prompt.columns or {})}, ""
        for literal, name in self.parts:
            text += literal
            if name is None:
                continue
            found = matching_fields(columns, name or own)
            value = columns[found[0]] if len(found) == 1 else None
            if not isinstance(value, str | int | float) or value == "":
                return InputError(
                    f"{prompt.origin}: the template's {{{name}}} has no text here. "
                    f"Fill it in, or name one of {', '.join(columns)}."
                )
            text += str(value)
        return replace(prompt, text=text, columns=columns)
