"""Prompts made from a template and a row's columns."""

from __future__ import annotations

import string
from dataclasses import replace

from ..errors import InputError
from ..text.prompts import Prompt
from .fields import Row, cells_named, names_in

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
        own, columns = column or USUAL_FIELD, dict(prompt.columns or {})
        if not cells_named(columns, own):
            own = own.rpartition(".")[2]  # it may have begun with the name of a list
            columns = {own: prompt.text, **columns}
        return self.fill_from(replace(prompt, columns=columns), own)

    def fill_from(self, prompt: Prompt, bare: str, inside: str = "") -> Row:
        """``bare`` is the column that {} means. A name is looked for ``inside`` a field first."""
        columns, text = prompt.columns or {}, ""
        for literal, name in self.parts:
            text += literal
            if name is None:
                continue
            found = cells_named(columns, f"{inside}.{name or bare}") or cells_named(
                columns, name or bare
            )
            value = found[0] if len(found) == 1 else None
            if not isinstance(value, str | int | float) or str(value).strip(" ") == "":
                return InputError(
                    f"{prompt.origin}: the template's {{{name}}} has no text here. "
                    f"Fill it in, or name one of {', '.join(names_in(columns))}."
                )
            text += str(value)
        return replace(prompt, text=text)


def fill_own_template(row: Prompt, template_column: str, column: str | None) -> Row:
    """The row's text is a template, for the fields that stand beside it."""
    try:
        template = Template(str(row.text))
    except InputError as error:
        return InputError(f"{row.origin}: {error}")
    return template.fill_from(row, column or USUAL_FIELD, template_column.rpartition(".")[0])


def looks_unfilled(row: Prompt, column: str | None) -> bool:
    """Whether the text has a place in braces that the row's own fields would fill."""
    if not isinstance(row.text, str) or "{" not in row.text:
        return False
    return isinstance(fill_own_template(row, column or "", None), Prompt)
