"""Results and the live page in a notebook: in a real JupyterLab, exported, and without scripts."""

import dataclasses
import html
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import jupyter_lab as jupyter
import nbformat
import numpy as np
import page_tour as tour
import pytest
from numpy.testing import assert_allclose
from selenium.webdriver import Keys
from test_views import HOSTILE, with_tokens

import lexframe_remote as lfr
from lexframe_remote.views.explorers import explorer_of
from lexframe_remote.views.text import visible

TEXT, SOURCE = "the city of ab", "the city is xy"
VIEWS = {
    "reading": 'frame.read(TEXT, order=0, positions="all")',
    "attention": "frame.attention(TEXT)",
    "patching": 'frame.patch(TEXT, source=SOURCE, part="attention", heads=True)',
    "circuit": "frame.circuit([TEXT], source=SOURCE)",
    "replies": "frame.generate_many([TEXT, SOURCE], samples=3, temperature=1, seed=0)",
}
TALL = (1280, 6000)  # so that every cell is drawn


def opening(folder):
    return f"""import lexframe_remote as lfr
frame = lfr.LexFrame({folder!r}, progress=False)
TEXT, SOURCE = {TEXT!r}, {SOURCE!r}"""


def result_of(view, frame):
    return eval(VIEWS[view], {"frame": frame, "TEXT": TEXT, "SOURCE": SOURCE})


def explore_reading(page, reading):
    tour.assert_grid(page, reading)
    page.click(page.cell(1, 2))
    page.keys(Keys.ARROW_UP)
    assert_allclose(page.numbers("#top td:last-child"), reading.probs[2, 2], atol=6e-4)


def explore_attention(page, attention):
    assert len(page.texts(".thumbnails button")) == 16
    page.press("Head 1.3")
    page.click("#tokens span:nth-child(6)")
    page.keys(Keys.ARROW_LEFT)
    assert page.texts("#grid > div:nth-child(2) tfoot span") == list(
        map(visible, attention.prompt.tokens)
    )
    tour.assert_weights(page, "#grid > div:nth-child(2)", attention["1.3"][np.tril_indices(8)])
    tour.assert_weights(page, "#grid > div:nth-child(4)", attention.weights[1, :, 4, :5])


def explore_patching(page, patching):
    assert_allclose(np.array(page.cells()[1:], float), patching.effects[1:], atol=6e-3)
    page.click(page.cell(2, 6))
    assert_allclose(np.array(page.cells("panel"), float), patching.head_effects[1:, 6], atol=6e-3)
    page.press("KL")
    assert_allclose(np.array(page.cells()[1:], float), patching.kl[1:], atol=6e-3)


def explore_circuit(page, circuit):
    page.press("Top 100")
    assert len(page.texts(".edge")) == len(circuit.top(100))
    node = page.find(".node[data-name]")
    name = node.get_attribute("data-name")
    page.click(node)
    listed = page.texts(".findings th")
    assert listed and all(name in edge for edge in listed)
    scores = [circuit.scores[circuit.edges.index(edge)] for edge in listed]
    assert_allclose(page.numbers(".findings .value"), scores, atol=6e-4)


def explore_replies(page, replies):
    page.pick("#prompts", f"2. {SOURCE}")
    assert page.texts("article .text") == [each.text for each in replies[3:]]
    first, second = (page.find(f"article:nth-child({n})").rect for n in (1, 2))
    assert first["y"] == second["y"] and first["x"] < second["x"]


def explore_all(page, frame):
    frames = page.driver.find_elements("css selector", "iframe[title=LexFrame]")
    for view, each in zip(VIEWS, frames, strict=True):
        page.until(lambda each=each: each.size["height"] > 100)
        assert not each.find_element("xpath", "following-sibling::*//table").is_displayed()
        with page.inside(each):
            globals()[f"explore_{view}"](page, result_of(view, frame))


def shown_tables(page):
    script = """return [...document.querySelectorAll(".jp-OutputArea-output")]
        .filter((each) => each.querySelector("table")?.checkVisibility()).length"""
    return page.driver.execute_script(script)


def test_each_view_in_jupyterlab_exported_and_without_scripts(page, lab, olmo, folder):
    path = lab.folder / "views.ipynb"
    jupyter.write_notebook(path, opening(folder), *VIEWS.values())
    with page.sized(*TALL):
        jupyter.open_notebook(page, lab.hub, path.name)
        jupyter.command(page, "notebook:run-all-cells")
        page.until(lambda: len(page.texts("iframe[title=LexFrame]")) == len(VIEWS))
        explore_all(page, olmo)
        jupyter.close_notebook(page)

        # Someone else's notebook is not trusted, so none of its scripts run.
        received = nbformat.read(path, 4)
        received.cells[0].source += "\n"
        nbformat.write(received, lab.folder / "received.ipynb")
        jupyter.open_notebook(page, lab.hub, "received.ipynb")
        page.until(lambda: shown_tables(page) == len(VIEWS))
        assert not page.texts("iframe") and "MessageChannel" not in page.find("body").text
        jupyter.close_notebook(page)

        export = [sys.executable, "-m", "nbconvert", "--to", "html", path]
        subprocess.run(export, check=True, capture_output=True)
        page.open(path.with_suffix(".html").as_uri())
        explore_all(page, olmo)
        page.driver.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": True})
        page.driver.refresh()
        page.driver.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": False})
        assert shown_tables(page) == len(VIEWS)


@pytest.mark.parametrize("where", ["local", "hub"])
def test_the_live_page_in_a_cell_takes_turns_with_the_notebook(page, lab, olmo, folder, where):
    site, path, go = getattr(lab, where), lab.folder / f"{where}.ipynb", lab.folder / f"{where}.go"
    public = f"public_url='{site}{jupyter.BASE}proxy/{{port}}/'" if where == "hub" else ""
    training = f"""import os, time
head = frame.model.lm_head.weight.data
head.zero_()
print("begun", flush=True)
while not os.path.exists({str(go)!r}): time.sleep(0.01)
head.copy_(-weights)"""
    cells = [
        f"{opening(folder)}\nweights = frame.model.lm_head.weight.data.clone()",
        f"page = frame.serve({public})\npage",
        training,
        "page.stop()",
    ]
    jupyter.write_notebook(path, *cells)
    changed = lfr.LexFrame(folder, progress=False)
    changed.model.lm_head.weight.data.neg_()
    with page.sized(*TALL):
        jupyter.open_notebook(page, site, path.name)
        for index in (0, 1):
            jupyter.run_cell(page, index)
        (cell,) = page.until(
            lambda: page.driver.find_elements("css selector", "iframe[title=LexFrame]")
        )
        with page.inside(cell):
            page.until(lambda: page.texts("#methods button"))
            page.press("logit lens")
            page.type("#prompt", TEXT)
            tour.assert_grid(page, olmo.read(TEXT, method="logit", positions="all"))
            assert "LexFrame(" not in page.script()
        jupyter.run_cell(page, 2, waits=False)
        page.until(lambda: "begun\n" in page.texts(".jp-OutputArea-output pre"))
        with page.inside(cell):
            page.find("#prompt").send_keys("c", Keys.ENTER)
            page.until(lambda: "notebook's cell" in page.find("#status").text)
            go.touch()
            page.settle()
            tour.assert_grid(page, changed.read(f"{TEXT}c", method="logit", positions="all"))
        jupyter.run_cell(page, 3)
        with page.inside(cell):
            page.type("#prompt", "d")
            assert page.texts(".error")
        jupyter.close_notebook(page)


def test_serve_takes_turns_with_the_programs_calls_and_stops(frame):
    live = frame.serve()
    root, token = re.fullmatch(r"(http://127.0.0.1:\d+)/\?token=(.+)", live.url).groups()
    edit = {"kind": "Ablate", "layer": "1.mlp"}
    asked = {
        "json": {"prompt": TEXT, "edits": [edit]},
        "headers": {"Authorization": f"Bearer {token}"},
    }
    expected = frame.read(TEXT).probs, frame.read(TEXT, edits=[lfr.Ablate("1.mlp")]).probs
    with ThreadPoolExecutor(2) as pool:
        answers = [
            pool.submit(httpx.post, f"{root}/api/read", timeout=60, **asked) for _ in range(10)
        ]
        while not answers[-1].done():
            assert_allclose(frame.read(TEXT).probs, expected[0], atol=1e-6)
    for answer in answers:
        assert_allclose(
            answer.result().json()["readings"]["order1"]["probs"], expected[1], atol=1e-5
        )
    port = int(root.rpartition(":")[2])
    with pytest.raises(lfr.InputError, match="Cannot listen"):
        frame.with_calibration().serve(port)
    first, live = live, frame.serve(port)  # as when its cell is run again
    assert "stopped" in repr(first) and httpx.post(f"{root}/api/read", **asked).status_code == 401
    live.stop()
    live.stop()
    with pytest.raises(httpx.ConnectError):
        httpx.get(root)
    assert token not in repr(live) and frame.read(TEXT).probs.any()


def enlarged(view, frame):
    """As large as a real model's, with random numbers."""
    result, random = result_of(view, frame), np.random.default_rng(0)
    if view == "replies":
        return lfr.Generations(result * 2000)
    ids = random.integers(2, 290, 3000 if view != "attention" else 300)
    prompt = dataclasses.replace(
        result.prompt, ids=ids, tokens=frame._backend.vocabulary.texts(ids)
    )
    if view == "attention":
        weights = random.random((16, 16, 300, 300), np.float32)
        return dataclasses.replace(result, prompt=prompt, layers=np.arange(1, 17), weights=weights)
    arrays = {name: each for name, each in vars(result).items() if isinstance(each, np.ndarray)}
    longer = {
        name: np.repeat(each, 375, each.shape.index(8))
        for name, each in arrays.items()
        if 8 in each.shape
    }
    rows = {
        name: np.repeat(each, 6, 0)
        for name, each in (arrays | longer).items()
        if each.ndim > 1 and "output" not in name
    }
    longer |= rows | {"layers": np.arange(30), "positions": np.arange(3000)}
    return dataclasses.replace(result, prompt=prompt, **longer)


@pytest.mark.parametrize("view", ["reading", "attention", "patching", "replies"])
def test_a_large_result_stays_small_and_says_what_it_left_out(page, frame, tmp_path, view):
    result = enlarged(view, frame)
    shown = result._repr_html_()
    assert len(shown.encode()) < 4_000_000
    (tmp_path / "large.html").write_text(f"<meta charset=utf-8>{shown}", encoding="utf-8")
    page.open((tmp_path / "large.html").as_uri())
    page.until(lambda: page.find("iframe").size["height"] > 100)
    with page.inside(page.find("iframe")):
        assert re.search(r"only the (last|first) [\d,]+ of [\d,]+", page.find(".left-out").text)
        if view == "attention":
            last = page.texts("#grid > div:nth-child(4) p")[0]
            key, weight = re.search(r"\((\d+)\): ([\d.]+)\.", last).groups()
            assert float(weight) == pytest.approx(result["8.0"][-1, int(key)], abs=6e-4)
    assert not page.crashes() and page.requested() == {(tmp_path / "large.html").as_uri()}


def test_text_stays_text_in_a_notebook(page, frame, tmp_path):
    text = "</script><img src=x onerror=alert(1)>\"'$x$"
    results = [
        with_tokens(frame.read("the city of", positions="all"), HOSTILE),
        frame.attention(text),
    ]
    results += [frame.generate_many([text], max_new_tokens=1), frame.patch(text, source=text[::-1])]
    (tmp_path / "all.html").write_text(
        "<meta charset=utf-8>" + "".join(each._repr_html_() for each in results), encoding="utf-8"
    )
    page.open((tmp_path / "all.html").as_uri())
    assert not page.texts("img")
    for each in page.driver.find_elements("css selector", "iframe")[1:]:
        with page.inside(each):
            assert page.texts("#text") == [text] and not page.texts("img")


def test_replies_are_still_a_list_and_a_circuit_needs_no_graphviz(frame, monkeypatch):
    replies = result_of("replies", frame)
    assert (
        isinstance(replies, list)
        and replies == list(replies)
        and lfr.Generations()._repr_html_() is None
    )
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    assert "pip install pygraphviz" in html.unescape(result_of("circuit", frame)._repr_html_())


def test_replies_under_edits_that_differ_only_late_have_a_column_each(frame):
    shared = [lfr.Ablate(layer, part) for layer in (1, 2, 3) for part in ("attention", "mlp")]
    replies = [
        frame.generate(TEXT, edits=[*shared, lfr.Ablate(4, part)], max_new_tokens=1)
        for part in ("attention", "mlp")
    ]
    (shown,) = explorer_of(lfr.Generations(replies)).data["prompts"]
    first, second = (reply["edits"] for reply in shown["replies"])
    assert first != second and first[:600] == second[:600]
