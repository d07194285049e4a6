"""The manual and the examples run, on a tiny model."""

import json
import re
import runpy
from pathlib import Path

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
        ("trace_a_fact", r"around layer \d+: -?[\d.]+ nats \["),
        ("indirect_object_circuit", r"\d+ heads keep"),
        ("steer_an_answer", "basis: (step .*' London|no step)"),
    ],
)
def test_an_example(script, last_line, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{script}.py"))
    assert re.search(last_line, capsys.readouterr().out.split("\n")[-2])


def test_the_figure_of_orders(capsys):
    runpy.run_path(str(ROOT / "examples" / "order_counts_hops.py"))["main"](count=2)
    assert len(capsys.readouterr().out.splitlines()) == 12 and Path("orders.png").is_file()


def test_the_notebook():
    cells, names = json.loads((ROOT / "examples" / "tour.ipynb").read_text())["cells"], {}
    for *statements, last in (cell["source"] for cell in cells if cell["cell_type"] == "code"):
        exec("".join(statements), names)
        shown = eval(last, names)
        assert shown._repr_png_() if hasattr(shown, "savefig") else "<table" in shown._repr_html_()
