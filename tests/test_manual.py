"""The manual and the examples run, on a tiny model."""

import json
import re
import runpy

import manual
import pytest
from manual import PAGES, ROOT


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    return manual.stand_in_model(tmp_path_factory.mktemp("deep"))


@pytest.fixture(autouse=True)
def prepared(deep_model, lexframe, monkeypatch):
    manual.prepare(deep_model, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, lexframe):
    text = page.read_text(encoding="utf-8")
    assert manual.run_page(page, lexframe, runs=[""]) == len(
        re.findall(r"(?<!-->\n)```(sh|python)", text)
    )
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists()


@pytest.mark.parametrize(
    "script, last_line",
    [
        ("where_facts_arrive", r"30 +[\d.]+ \[.*\]"),
        ("indirect_object_heads", "Direct effect|raises the target"),
        ("steer_an_answer", "basis: (step .*' London|no step)"),
    ],
)
def test_an_example(script, last_line, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{script}.py"))
    assert re.search(last_line, capsys.readouterr().out.split("\n")[-2])


def test_the_notebook():
    cells, names = json.loads((ROOT / "examples" / "tour.ipynb").read_text())["cells"], {}
    for *statements, last in (cell["source"] for cell in cells if cell["cell_type"] == "code"):
        exec("".join(statements), names)
        shown = eval(last, names)
        assert shown._repr_png_() if hasattr(shown, "savefig") else "<table" in shown._repr_html_()
