"""What a person does on the live page. ``frame`` gives what must be shown, on any backend."""

import contextlib
import csv
import io

import numpy as np
from numpy.testing import assert_allclose
from selenium.webdriver import Keys

import lexframe_remote as lfr
from lexframe_remote.views.text import visible

shown = np.vectorize(visible)


def assert_grid(page, reading):
    assert page.cells() == shown(reading.tokens[..., 0]).tolist()


def assert_followed(page, values):
    assert_allclose(np.array(page.cells(), dtype=float), values, atol=7e-4)


def assert_listed(page, values, names, atol=6e-3):
    """The first list of findings has the largest values, each under its own name."""
    listed = page.texts(".findings:first-of-type th")
    order = np.argsort(-np.abs(values), kind="stable")[: len(listed)]
    assert listed and listed == [names[index] for index in order]
    assert_allclose(page.numbers(".findings:first-of-type .value"), values[order], atol=atol)


def read_and_follow(page, frame, text, word):
    page.type("#prompt", text)
    assert_grid(page, frame.read(text, positions="all"))
    page.press("order 0")
    assert page.texts("#meaning b") == ["order 0. "]
    page.type("#follow", word)
    reading = frame.read(text, order=0, positions="all", track=[lfr.Answer(word)])
    assert_followed(page, reading.tracked_probability[..., 0])
    page.press("Show rank")
    assert_followed(page, reading.tracked_rank[..., 0])
    page.press("Show probability")
    page.press("Stop following")
    page.click("#compare")
    tops = [each.tokens[:, 0, 0] for each in frame.compare(text).values()]
    assert page.cells() == shown(np.transpose(tops)).tolist()
    page.click("#compare")


def inspect(page, frame, text):
    """Ends on the attention of the strongest head, whose name it returns."""
    tokens = frame.tokenize(text).tokens
    position, places = len(tokens) - 2, [f"{visible(t)} ({i})" for i, t in enumerate(tokens)]
    page.press("order 0")
    page.click(page.cell(3, position))
    reading = frame.read(text, order=0, positions=position)
    assert page.texts("#top th") == list(map(visible, reading.tokens[3, 0]))
    assert_allclose(page.numbers("#top td:last-child"), reading.probs[3, 0], atol=6e-4)
    assert len(page.texts("path.curve")) == 4
    about = {"target": int(reading.ids[3, 0, 0]), "position": position}
    page.press("Where from")
    sources = np.nansum(frame.ledger(text, **about).sources, 0)
    assert_listed(page, sources, places)
    darkest = page.find(f"#tokens span:nth-child({np.abs(sources).argmax() + 1})")
    assert "--shade: 1.000" in darkest.get_attribute("style")
    page.press("What caused it")
    effects = frame.attribute(text, order="inf", heads=True, **about).head_effects
    heads = [f"{block}.{head}" for block, head in np.ndindex(effects.shape)]
    assert_listed(page, effects.ravel(), heads)
    head = heads[np.abs(effects).argmax()]
    page.press(f"Attention of {head}")
    assert_listed(
        page, frame.attention(text, heads=head)[head][position, : position + 1], places, 6e-4
    )
    return head


def intervene(page, frame, text, head, second, word):
    """After ``inspect``. Returns the edits in force."""
    tokens = frame.tokenize(text).tokens
    position, last = len(tokens) - 2, len(frame.tokenize(second)) - 1
    page.press(f"Mask {visible(tokens[0])} (0)")
    page.press("What caused it")
    mlp = page.texts(".findings + .findings th")[0]
    page.press(f"Ablate {mlp}")
    page.press("Tokens")
    page.click("#open-second")
    page.type("#second-prompt", second)
    page.drag(page.cell(2, 0, "second-grid"), page.cell(2, 1))
    page.click(page.cell(1, last, "second-grid"))
    page.keys(Keys.ARROW_LEFT, Keys.ENTER)
    page.click("#open-second")
    edits = [
        lfr.Mask(head, 0, position=position),
        lfr.Ablate(mlp, position=position),
        lfr.Patch(2, second, position=1, source_position=0),
        lfr.Patch(1, second, position=position, source_position=last - 1),
    ]
    options = {"order": 0, "positions": "all"}
    assert_grid(page, frame.read(text, edits=edits, **options))
    page.click("#edits li:nth-child(2) input")
    del edits[1]
    page.click(page.cell(frame.depth - 1, position + 1))
    page.type("#toward", word)
    how = {"layer": frame.depth - 1, "direction": "fisher", "order": "inf"}
    steered = frame.steer(text, toward=lfr.Answer(word), edits=edits, **how)
    assert steered.verdict in page.find("#edits").text
    edits.append(steered.edit)
    page.type("#follow", word)
    before, after = (
        frame.read(text, edits=each, track=[lfr.Answer(word)], **options).tracked_probability[
            ..., 0
        ]
        for each in ([], edits)
    )
    assert np.abs(after - before).max() > 0.005
    for view, values in [("Before", before), ("Difference", after - before), ("After", after)]:
        page.press(view)
        assert_followed(page, values)
    page.press("Stop following")
    return edits


def write_on(page, frame, text, edits, count):
    """Stops once it has seen some tokens come, which is how they are known to stream."""
    start = len(frame.tokenize(text))
    page.find("#continue").click()
    page.until(lambda: len(page.texts("#tokens .written")) >= count)
    page.driver.execute_script("document.getElementById('stop').click()")
    page.settle()
    written = page.texts("#tokens .written")
    reply = frame.generate(text, edits=edits, max_new_tokens=len(written))
    assert written == list(map(visible, reply.tokens)) and page.texts("#written") == [reply.text]
    ids = [*reply.prompt.ids, *reply.ids]
    positions = f"{max(0, start + len(written) - 24)}:"
    reading = frame.read(ids, order=0, positions=positions, edits=edits)
    assert_grid(page, reading)
    return reading


def run_script(page):
    names, printed = {}, io.StringIO()
    with contextlib.redirect_stdout(printed):
        exec(page.script(), names)
    return names, printed.getvalue()


def take_away(page, frame, reading):
    """Of the ``reading`` on screen, at its last position and the last layer but one."""
    names, printed = run_script(page)
    assert_grid(page, names["reading"])
    probs = names["reading"].probs[frame.depth - 1, -1]
    assert_allclose(page.numbers("#top td:last-child"), probs, atol=6e-4)
    assert str(probs[0]) in printed
    page.pick("#export", "The grid as CSV")
    with page.downloaded("read.csv").open(encoding="utf-8-sig", newline="") as file:
        column = [float(row["probability"]) for row in csv.DictReader(file)]
    assert_allclose(column, reading.probs.ravel(), atol=2e-4)
