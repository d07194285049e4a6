"""What a person does on the live page. ``frame`` gives what must be shown, on any backend."""

import contextlib
import csv
import io
import re

import numpy as np
from numpy.testing import assert_allclose
from selenium.webdriver import Keys

import lexframe_remote as lfr
from lexframe_remote.views.text import labels_of, visible

shown = np.vectorize(visible)


def assert_grid(page, reading):
    assert page.cells() == shown(reading.tokens[..., 0]).tolist()


def assert_followed(page, values):
    assert_allclose(np.array(page.cells(), dtype=float), values, atol=7e-4)


def listed_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def file_name(text, ending):
    return "-".join(re.findall(r"\w+", text.lower())) + f".{ending}"


def assert_listed(page, values, names, atol=6e-3):
    """The first list of findings has the largest values, each under its own name."""
    listed = page.texts(".findings:first-of-type th")
    order = np.argsort(-np.abs(values), kind="stable")[: len(listed)]
    assert listed and listed == [names[index] for index in order]
    assert_allclose(page.numbers(".findings:first-of-type .value"), values[order], atol=atol)


def assert_weights(page, selector, weights):
    script = "return [...document.querySelectorAll(arguments[0])].map(each => each.title)"
    hints = page.driver.execute_script(script, f"{selector} tbody td")
    found = [float(hint.rpartition(": ")[2]) for hint in hints if hint]
    assert_allclose(found, np.ravel(weights), atol=6e-4)


def read_and_follow(page, frame, text, word):
    page.type("#prompt", text)
    page.press("order 1")
    assert_grid(page, frame.read(text, positions="all"))
    page.press("order 0")
    assert page.texts("#meaning b")[0] == "order 0. "
    page.type("#follow", f"␣{word}")
    reading = frame.read(text, order=0, positions="all", track=[lfr.Answer(word)])
    assert_followed(page, reading.tracked_probability[..., 0])
    page.press("Show rank")
    assert_followed(page, reading.tracked_rank[..., 0])
    page.press("Show probability")
    page.press(f"Stop following ␣{word}")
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
    assert_allclose(np.array(page.cells("head-map"), float), effects, atol=6e-3)
    head = heads[np.abs(effects).argmax()]
    page.press(f"Attention of {head}")
    attention = frame.attention(text, heads=head)
    assert_listed(page, attention[head][position, : position + 1], places, 6e-4)
    assert_weights(page, "#block", attention.weights[0, :, position, : position + 1])
    assert_weights(page, "#pattern", attention[head][np.tril_indices(len(tokens))])
    assert page.texts("#pattern tfoot span") == list(map(visible, tokens))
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
    steered = frame.steer(text, toward=lfr.Answer(word), edits=edits, whole=True, **how)
    assert (f"writes “ {word}”" in page.find("#edits").text) == steered.flipped
    edits += steered.edits
    page.type("#follow", f"␣{word}")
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
    page.keys(Keys.ESCAPE)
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
    assert written == labels_of(reply.tokens) and page.texts("#written") == [reply.text]
    assert page.texts("#unedited") == [frame.generate(text, max_new_tokens=len(written)).text]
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


def take_away(page, frame, text, reading):
    """Of the ``reading`` on screen, at the text's last position and the last layer but one."""
    names, printed = run_script(page)
    assert_grid(page, names["reading"])
    probs = names["reading"].probs[frame.depth - 1, len(frame.tokenize(text)) - 1]
    assert_allclose(page.numbers("#top td:last-child"), probs, atol=6e-4)
    assert str(probs[0]) in printed and page.texts("#unedited") == [names["unedited"].text]
    page.pick("#export", "The numbers as CSV")
    rows = listed_rows(page.downloaded(file_name(text, "order0.csv")))
    assert_allclose([float(row["probability"]) for row in rows], reading.probs.ravel(), atol=2e-4)


def two_prompts(page, frame, text, second):
    """The map of patching and the circuit, and the edits that are made from them."""
    page.pick("#examples", "Two facts, to patch")
    page.type("#prompt", text)
    page.type("#second-prompt", second)
    page.type("#follow", "␣Paris")
    page.type("#follow", "␣Rome")
    pair = {"source": second, "target": lfr.Contrast(" Paris", " Rome")}

    def assert_outcome(edits):
        sweep = frame.sweep(text, {"edited": edits}, target=pair["target"])
        numbers = re.findall(r"[+-]?\d+\.\d\d", page.texts("#outcome")[0])
        assert_allclose(list(map(float, numbers)), [sweep.base, sweep.values[0]], atol=6e-3)
        assert abs(sweep.effects[0]) > 0.012

    page.press("Patching map")
    effects = frame.patch(text, **pair).effects
    assert_allclose(np.array(page.cells(), float), effects, atol=6e-3)
    layer, position = map(int, np.unravel_index(np.abs(effects).argmax(), effects.shape))
    page.click(page.cell(layer, position))
    page.keys(Keys.ENTER)
    assert_outcome([lfr.Patch(layer, second, position=position)])
    page.click("#edits li button")
    page.press("MLP")
    effects = frame.patch(text, part="mlp", **pair).effects
    assert_allclose(np.array(page.cells()[1:], float), effects[1:], atol=6e-3)

    page.press("Circuit")
    page.press("Top 50")
    circuit = frame.circuit([text], **pair)
    script = "return [...document.querySelectorAll('.edge')].map(each => each.dataset.name)"
    assert set(page.driver.execute_script(script)) == set(circuit.top(50))
    edge, node = circuit.top(50)[0], page.find(".node[data-name]")
    name = node.get_attribute("data-name")
    page.click(node)
    assert_outcome([lfr.Patch(name, second, position="all")])
    page.pick("#edits select", "to its mean")
    mean = {"mean": frame.sequences(most=16, length=17), "pool": "1:"}
    assert_outcome([lfr.Ablate(name, position="all", propagate=True, **mean)])
    names = run_script(page)[0]
    assert f"{names['outcome'].values[0]:+.2f} with" in page.texts("#outcome")[0]
    assert names["circuit"].top(50) == circuit.top(50)
    page.click(node)
    page.keys(Keys.ARROW_LEFT)  # from the first node to the strongest edge
    assert page.focused().get_attribute("data-name") == edge
    page.keys(Keys.ENTER)
    assert_outcome([lfr.Patch(edge, second, position="all")])
    page.press("Grids")
    edited = frame.read(
        text,
        order=0,
        positions="all",
        edits=[lfr.Patch(edge, second, position="all")],
        track=[" Rome"],
    )
    assert_followed(page, edited.tracked_probability[..., 0])
    page.press("Where from")
    assert "an edge is ablated" in page.find("#panel").text


def chat(page, frame):
    """With a system prompt and a prefilled reply. Returns the messages."""
    page.pick("#examples", "A fact")
    page.click("#chat")
    for setting, value in {"#system": "be brief", "#prefill": "so", "#length": "3"}.items():
        page.set(setting, value)
    messages = [{"role": "system", "content": "be brief"}]
    for text in ("hi", "more"):
        page.type("#prompt", text)
        messages += [{"role": "user", "content": text}, {"role": "assistant", "content": "so"}]
        reply = frame.generate(messages, max_new_tokens=3)
        assert page.texts("#tokens span") == labels_of(frame.tokenize(reply).tokens)
        messages[-1] = {"role": "assistant", "content": f"so{reply.text}"}
    assert page.texts(".turn .text") == [each["content"] for each in messages]
    return messages
