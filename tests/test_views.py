"""Tokens and prompts stay text in the terminal, the notebook, the plot and the spreadsheet."""

import dataclasses
import io
import sys
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.text import Text
from rich.cells import cell_len
from rich.console import Console

import lexframe_remote as lfr
from lexframe_remote.views.spreadsheet import as_cell

HOSTILE = ["[/bold]", "\x1b[31m", "</script><b>", "$x^$", "=1+1"]


def with_tokens(reading, tokens):
    """The reading with these as its layers' top tokens, and in its prompt."""
    column = np.array(tokens, dtype=object)[:, None, None]
    prompt = replace(reading.prompt, text="".join(tokens))
    ids = np.broadcast_to(1000 + np.arange(len(tokens))[:, None, None], reading.ids.shape)
    return replace(
        reading, prompt=prompt, ids=ids, tokens=np.broadcast_to(column, reading.tokens.shape)
    )


def printed(result, **options):
    console = Console(file=io.StringIO(), width=80, **options)
    console.print(result)
    return console.file.getvalue()


def test_the_terminal(frame):
    text = printed(with_tokens(frame.read("abc"), HOSTILE))
    assert "\x1b" not in text and all(
        text.count(each) == 2 for each in ("[/bold]", "\\x1b[31m", "$x^$")
    )


def test_columns_line_up_with_wide_characters(frame):
    text = printed(with_tokens(frame.read("abc"), ["中文", "😀", " a\n", "\\xe4", "很长" * 20]))
    rows = [line for line in text.splitlines() if line[:5].strip().isdigit()]
    assert len(rows) == 5 and len({cell_len(line) for line in rows}) == 1 and "␣a↵" in rows[2]


def test_shade_needs_a_colour_terminal(frame):
    reading, terminal = frame.read("abc"), {"force_terminal": True, "color_system": "truecolor"}
    assert "48;2;" in printed(reading, no_color=False, **terminal)
    assert "48;2;" not in printed(reading, no_color=True, **terminal)


def test_the_notebook(frame):
    html = with_tokens(frame.read("abc"), HOSTILE)._repr_html_()
    assert "<table" in html and "&lt;/script&gt;&lt;b&gt;" in html and "<b>" not in html


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_the_plot(frame, suffix, tmp_path):
    figure = with_tokens(frame.read("abc"), HOSTILE).plot()
    figure.savefig(tmp_path / f"plot.{suffix}")  # "$x^$" would not parse as mathematics
    assert {"$x^$", "[/bold]", "\\x1b[31m"} <= {each.get_text() for each in figure.findobj(Text)}


def test_the_spreadsheet():
    cells = ["=1+1", " @x", "+a", "-a", "'s", "-1.5", "a=b", -2.0, float("nan")]
    assert list(map(as_cell, cells)) == [
        "'=1+1",
        "' @x",
        "'+a",
        "'-a",
        "''s",
        "-1.5",
        "a=b",
        -2.0,
        "",
    ]


def test_plots_draw_the_results_numbers(frame):
    found = frame.compare("abcd", positions="all", track=["a"])
    assert np.array_equal(
        found.plot("grid").axes[2].images[0].get_array(), found["order1"].probs[..., 0]
    )
    assert np.array_equal(found.plot("kl").axes[0].lines[1].get_ydata(), found["order0"].kl.mean(1))
    assert np.array_equal(
        found.plot("tracked").axes[0].lines[0].get_ydata(), found["logit"].probability("a")[:, -1]
    )
    effects, patched = (
        frame.attribute("abcd", heads=True),
        frame.patch("abcd", source="xbcd", heads=True),
    )
    assert [bar.get_width() for bar in effects.plot().axes[2].patches] == effects.effects[
        :, 2
    ].tolist()
    assert np.array_equal(patched.plot().axes[0].images[0].get_array(), patched.effects)


def test_a_long_grid_says_what_it_leaves_out(frame):
    with pytest.warns(lfr.LexFrameWarning, match="last 24 of 30"):
        frame.read("a" * 30, positions="all").plot()


@pytest.mark.parametrize("package, method", [("matplotlib", "plot"), ("pandas", "to_pandas")])
def test_a_missing_extra_names_its_install_command(frame, package, method, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(lfr.LexFrameError, match=f"pip install {package}"):
        getattr(frame.read("abc"), method)()


def test_tick_labels_without_a_font_are_codes(frame, monkeypatch):
    monkeypatch.setattr("lexframe_remote.views.figures.canvas._font_for", lambda _: None)
    patching = frame.patch("ab", source="cd")
    prompt = dataclasses.replace(patching.prompt, tokens=["中", "b"])
    with pytest.warns(lfr.LexFrameWarning, match="by code"):
        figure = dataclasses.replace(patching, prompt=prompt).plot()
    figure.draw_without_rendering()
    assert "\\u4e2d 0" in [label.get_text() for label in figure.axes[0].get_xticklabels()]


def test_the_colour_bars_label_fits_a_shallow_model(frame):
    figure = frame.read("abc", positions="all").plot()
    figure.draw_without_rendering()
    label = figure.axes[-1].yaxis.label.get_window_extent()
    assert label.y0 >= 0 and label.y1 <= figure.bbox.height
