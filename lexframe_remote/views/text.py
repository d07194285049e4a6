"""The user's text, made visible and inert."""

from __future__ import annotations

import codecs
import math
import re
import unicodedata
from collections.abc import Iterable

from rich.cells import cell_len, set_cell_size

from ..methods import method_named
from ..results.base import Info, Label
from ..results.interventions import OfTarget, Target
from ..results.noise import CLEARANCE, is_under
from ..results.readings import Comparison, Reading
from ..support.metrics import words_of
from ..text.prompts import Tokenized

GLYPHS = {" ": "␣", "\n": "↵", "\t": "⇥"}
# Controls, invisible formatting, unassigned code points and unusual spaces.
ESCAPED_CATEGORIES = ("C", "Z")
ORDERS_NOTE = "Order 0 is what the state holds; order 1 is what it can draw from its prefix."
QUICK_NOTE = "Quick is near order 1: between its anchors, it sees a little of a later prefix."
CARRIER_NOTE = (
    "A state that is read in another text shows what it is about, not what comes next, so only "
    "its words and ranks are shown."
)
CARRIED = {
    True: "States are carried through the edited layers.",
    False: "The edited states are carried through unedited layers: see --through-edits.",
}
NOISE_MARK = "~"
# How a token spells a byte of an unfinished character.
ESCAPED_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")
WORDS_NOTE = "Only words are listed; probabilities and ranks are among all tokens."


def escape(character: str) -> str:
    """Past ASCII, \\x is kept for the bytes of an unfinished character."""
    is_latin = 0x80 <= ord(character) <= 0xFF
    return f"\\u{ord(character):04x}" if is_latin else character.encode("unicode_escape").decode()


def inert(text: str) -> str:
    """On one line, with nothing that a terminal would obey. Plain spaces stay."""
    return "".join(
        GLYPHS.get(character, escape(character))
        if character != " " and unicodedata.category(character).startswith(ESCAPED_CATEGORIES)
        else character
        for character in text
    )


def visible(token: str) -> str:
    """A token, with its spaces shown. A lone accent gets a dotted circle to sit on."""
    base = "◌" if token and unicodedata.category(token[0]) in ("Mn", "Me") else ""
    return base + inert(token).replace(" ", GLYPHS[" "])


def pieces_of(tokens: Iterable[str]) -> list[str]:
    """A text's tokens, to be joined. A character of several tokens stands in the last of them."""
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    raw = [
        ESCAPED_BYTE.sub(lambda byte: bytes.fromhex(byte[1].decode()), token.encode())
        for token in tokens
    ]
    return [decoder.decode(each, final=place == len(raw)) for place, each in enumerate(raw, 1)]


def labels_of(tokens: Iterable[str]) -> list[str]:
    """A text's tokens, made visible. A part of a character shows it, with "…" for the rest."""
    tokens = list(tokens)
    pieces, labels = pieces_of(tokens), []
    for place, (token, piece) in enumerate(zip(tokens, pieces, strict=True)):
        if piece == token or ESCAPED_BYTE.search(piece.encode()):
            labels.append(visible(token))
            continue
        start = "…" * bool(re.match(r"\\x[89ab]", token))
        is_open = bool(re.search(r"\\x[c-f].(\\x[89ab].)*$", token)) or not piece
        later = next(filter(None, pieces[place + 1 : place + 4]), "\\")[0] * is_open
        labels.append(visible(token if later == "\\" else start + piece + later + "…" * is_open))
    return labels


def prompt_line(text: str, width: int = 160) -> str:
    """Spaces at either end are shown. A long prompt keeps its end, which the reading is of."""
    body = text.strip(" ")
    start = len(text) - len(text.lstrip(" ")) if body else 0
    line = visible(text[:start]) + inert(body) + visible(text[start + len(body) :])
    return line if cell_len(line) <= width else shorten(line[::-1], width)[::-1]


def shorten(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 1).rstrip(" ") + "…"


def number(value: float | None, form: str = ".2f") -> str:
    return "-" if value is None or math.isnan(value) else format(value, form)


def method_title(method: str | None) -> str:
    return method_named(method).title


def has_probabilities(info: Info) -> bool:
    """False for a state in another text, whose probabilities and KL are not about this prompt."""
    return info.carrier is None


def is_about_words(reading: Reading) -> bool:
    return bool(reading.words_only or reading.info.carrier)


def notes_on(comparison: Comparison) -> list[str]:
    applies = {
        ORDERS_NOTE: any(method.startswith("order") for method in comparison),
        QUICK_NOTE: "quick" in comparison,
        CARRIER_NOTE: any(reading.info.carrier for reading in comparison.values()),
        WORDS_NOTE: comparison.first.words_only,
    }
    return [note for note, does in applies.items() if does]


def band_title(reading: Reading) -> str:
    band = reading.band()
    return f"Words that stand out over layers {band[0]} to {band[-1]}"


def target_title(target: Target) -> str:
    return " over ".join(map(visible, target.tokens))


def measured_title(result: OfTarget) -> str:
    """The target, or the metric where one was asked for."""
    if result.metric is None:
        return target_title(result.target)
    return f"the {metric_title(result.metric, result.target)}"


def metric_title(metric: str, target: Target) -> str:
    """With as much of the target as the metric is of."""
    title = inert(words_of(metric).title)
    if words_of(metric).needs_contrast:
        return f"{title} of {target_title(target)}"
    return f"{title} of {visible(target.tokens[0])}" if metric == "log_probability" else title


def block_label(layer: int) -> str:
    return f"b{layer - 1}" if layer > 0 else "-"


def noise_mark(effect: float, noise: float) -> str:
    """What stands after an effect in a table. Without noise it takes no room."""
    return "" if not noise > 0 else NOISE_MARK if is_under(effect, noise) else " "


def noise_notes(noise: float, info: Info, marked: str = f"{NOISE_MARK} marks") -> list[str]:
    """``marked`` says how the view shows those effects."""
    if not noise > 0:
        return []
    return [
        f"{marked} effects under {CLEARANCE * noise:.2g}, which may be rounding: that is twice "
        f"the noise of {info.dtype}, {noise:.2g}."
    ]


def edit_lines(info: Info) -> list[str]:
    """Each edit, and whether the layers that carry a state have it too."""
    lines = [f"with {inert(edit.caption)}" for edit in info.edits]
    if lines and info.through_edits is not None and info.method:
        is_carried = any(method_named(name).responds for name in info.method.split(","))
        lines += [CARRIED[info.through_edits]] if is_carried else []
    return lines


def appended_note(prompt: Tokenized) -> list[str]:
    if not prompt.appended:
        return []
    shared = visible("".join(prompt.tokens[-prompt.appended :]))
    return [f"Both answers start with {shared}, so it was added; they are contrasted after it."]


def heading(prompt: Tokenized, info: Info) -> list[str]:
    """What stands above one prompt's tables."""
    return [prompt_line(prompt.text), provenance(info), *appended_note(prompt), *edit_lines(info)]


def position_title(label: Label) -> str:
    if not isinstance(label, str):
        return f"position {label}"
    return inert(label) if label.startswith(("each prompt's", "the one")) else f"at {inert(label)}"


def model_lines(names: Iterable[str], infos: Iterable[Info]) -> list[str]:
    """Of a diff: our model, and the other."""
    ours, other = (provenance(info, name) for name, info in zip(names, infos, strict=True))
    return [f"Ours: {ours}", f"The other: {other}"]


def provenance(info: Info, name: str | None = None) -> str:
    parts = [name or info.model, info.dtype, "remote" if info.remote else ""]
    parts.append("general route" if info.route == "general" else "")
    parts.append("" if info.calibration_rank is None else f"rank {info.calibration_rank}")
    parts.append(f"derivatives by {info.derivatives}" if info.derivatives else "")
    return inert(", ".join(filter(None, parts)))
