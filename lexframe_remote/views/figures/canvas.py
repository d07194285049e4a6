"""What the plots share: the figure, safe colours, and fonts for the user's text."""

from __future__ import annotations

import io
import itertools
import textwrap
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter

from ...context import warn
from ...results.noise import CLEARANCE
from ...text.prompts import Tokenized
from ..text import escape, shorten, visible

# Okabe and Ito's colours, each with its own dash, so that no reader needs the colour alone.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", "-.", ":")
BASE_FONT = "DejaVu Sans"
MOST_LABELS = 64
CAPTION_LINE = 0.14  # inches


class Picture(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def new_figure(width: float, height: float) -> Picture:
    return Picture(figsize=(width, height), dpi=150, layout="constrained")


def line_styles() -> Iterator[dict[str, Any]]:
    pairs = zip(itertools.cycle(COLOURS), itertools.cycle(DASHES))
    return (
        {"color": colour, "linestyle": dash, "marker": ".", "markersize": 4}
        for colour, dash in pairs
    )


def layer_axis(axes: Axes) -> None:
    axes.set_xlabel("layer")
    axes.locator_params("x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)


def label_positions(axes: Axes, prompt: Tokenized, positions: np.ndarray) -> None:
    """The columns of an image, by token and position. Of very many, only some get a label."""
    count, tokens = len(positions), prompt.tokens[positions]
    ticks = range(count - 1, -1, -max(1, -(-count // MOST_LABELS)))
    labels = [f"{shorten(visible(tokens[j]), 12)} {positions[j]}" for j in ticks]
    axes.set_xticks(ticks, labels, rotation=90, fontsize=7)


def kl_scale(axes: Axes) -> None:
    """Logarithmic, but with room for the zero of an exact reading."""
    axes.set_yscale("symlog", linthresh=0.01)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_ylim(bottom=0)


def rank_scale(axes: Axes) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.invert_yaxis()


def caption(figure: Picture, *paragraphs: str) -> None:
    """The figure grows to hold it, so that the panels keep their height."""
    columns = int(15 * figure.get_figwidth())
    lines = [line for each in paragraphs for line in textwrap.wrap(each, columns)]
    if lines:
        figure.supxlabel("\n".join(lines), fontsize=8)
        figure.set_figheight(figure.get_figheight() + CAPTION_LINE * len(lines))


def legend(figure: Figure, entries: Iterable[tuple[str, Artist]], **style: Any) -> None:
    """The labels are set afterwards, since matplotlib drops one that starts with an underscore."""
    labels, handles = zip(*entries, strict=True)
    drawn = figure.legend(
        handles, ["x"] * len(labels), loc="outside right center", frameon=False, **style
    )
    for text, label in zip(drawn.get_texts(), labels, strict=True):
        text.set_text(label)


def noise_band(draw_span: Callable[..., object], noise: float, centre: float = 0.0) -> None:
    """Where an effect may be rounding. It takes ``axvspan`` or ``axhspan``."""
    if noise > 0:
        reach = CLEARANCE * noise
        draw_span(centre - reach, centre + reach, color="#555555", alpha=0.3, linewidth=0, zorder=3)


def colour_by_sign(values: Iterable[float]) -> list[str]:
    return [COLOURS[1] if value < 0 else COLOURS[0] for value in values]


def finish(figure: Figure) -> Figure:
    """Keep all text literal, and find a font for each character or else spell out its code."""
    missing: set[str] = set()
    for text in figure.findobj(Text):
        text.set(parse_math=False, usetex=False)
        fonts = {each: _font_for(each) for each in text.get_text() if not each.isascii()}
        absent = {each for each, font in fonts.items() if font is None}
        if fonts:
            text.set_fontfamily(list(dict.fromkeys([BASE_FONT, *filter(None, fonts.values())])))
        if absent:
            text.set_text(_by_code(text.get_text()))
            text.set_fontsize(0.7 * float(text.get_fontsize()))
        missing |= absent
    for axes in figure.axes:  # a fixed label is written anew at each drawing, from its formatter
        for axis in (axes.xaxis, axes.yaxis):
            if isinstance(formatter := axis.get_major_formatter(), FuncFormatter):
                axis.set_major_formatter(_formatter_by_code(formatter))
    if missing:
        warn(
            f"No font here has {min(missing)!r}, so the plot shows such characters by code. "
            "Install one, such as Noto Sans CJK, and clear matplotlib's font cache."
        )
    return figure


def _formatter_by_code(usual: FuncFormatter) -> FuncFormatter:
    return FuncFormatter(lambda value, index: _by_code(usual(value, index)))


def _by_code(text: object) -> str:
    return "".join(
        each if each.isascii() or _font_for(each) else escape(each) for each in str(text)
    )


@cache
def _font_for(character: str) -> str | None:
    fonts = font_manager.fontManager.ttflist
    names = {
        font.name for font in fonts if font.style == "normal" and font.weight in (400, "normal")
    }
    # The "Last Resort" font has a placeholder for everything; colour fonts cannot be drawn.
    usable = [name for name in names if "Last Resort" not in name and "Color" not in name]
    for name in sorted(usable, key=lambda name: (name != BASE_FONT, "Sans" not in name, name)):
        if ord(character) in _characters_of(name):
            return name
    return None


@cache
def _characters_of(name: str) -> frozenset[int]:
    path = font_manager.findfont(font_manager.FontProperties(family=[name]))
    return frozenset(font_manager.get_font(path).get_charmap())
