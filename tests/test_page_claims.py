"""The live page claims only what happened. Edits belong to tokens, and text to its model."""

import page_tour as tour
import pytest
from live_page import serving
from matplotlib.image import imread
from numpy.testing import assert_allclose
from test_phrases import near
from tiny_models import tiny_model, tiny_tokenizer

import lexframe_remote as lfr
from lexframe_remote.views.text import visible

pytestmark = pytest.mark.filterwarnings("ignore::lexframe_remote.LexFrameWarning")
TEXT = "the city of a-"
LAST = 7
HOW = {"layer": 3, "direction": "fisher", "order": "inf", "whole": True}
ALL = {"order": 0, "positions": "all"}


def steer(page, olmo, text=TEXT):
    word = near(olmo, text).text
    page.type("#toward", word)
    return word


def ablate_an_mlp(page):
    page.press("What caused it")
    name = page.texts(".findings + .findings th")[0]
    page.press(f"Ablate {name}")
    return name


def test_a_steer_writes_the_whole_word_or_says_how_far_it_got(served, page, olmo):
    page.type("#prompt", TEXT)
    word = steer(page, olmo)
    assert f"writes “{word}”" in page.find("#edits").text
    page.click("#continue")
    assert page.texts("#written")[0].startswith(word)
    assert not page.texts("#unedited")[0].startswith(word)

    page.click("#edits li button")
    page.click(page.cell(0, LAST))
    page.type("#toward", "Zagreb")
    found = olmo.steer(TEXT, toward=lfr.Answer("Zagreb"), **HOW | {"layer": 0})
    assert not found.flipped and f"{found.reached} of 6 tokens" in page.find("#edits .notice").text


def test_a_strength_and_steering_at_every_token(served, page, olmo):
    page.type("#prompt", TEXT)
    first, *others = olmo.steer(TEXT, toward=steer(page, olmo), **HOW).edits
    page.set("#edits [type=number]", "0.01")
    assert "Missed" in page.find("#edits").text
    page.set("#edits [type=number]", "1.5")
    page.click("#edits .options [type=checkbox]")
    page.click("#continue")
    written = tour.run_script(page)[0]["reading"]
    edits = [lfr.Add(3, 1.5 * first.vector, position=f"{LAST}:")]
    intended = olmo.tokenize(TEXT + near(olmo, TEXT).text).ids.tolist()
    edits += [
        lfr.Add(3, 1.5 * each.vector, position=each.position)
        for each in others
        if written.prompt.ids.tolist()[: each.position + 1] == intended[: each.position + 1]
    ]
    assert page.texts("#written") == [olmo.generate(TEXT, edits=edits, max_new_tokens=16).text]
    tour.assert_grid(page, written)


def test_the_selection_stays_while_the_model_writes(served, page, olmo):
    page.type("#prompt", TEXT)
    for _ in range(2):  # until it has left the grid
        page.click("#continue")
    assert page.texts("#grid tfoot small")[0] == "16"
    assert page.texts("#cell")[0].startswith(f"Layer 3, position {LAST}")
    assert page.texts("#top th") == list(map(visible, olmo.read(TEXT, order=0).tokens[3, 0]))
    assert f"layer 3, to write the word after - ({LAST})" in page.texts("#steers-at")[0]
    word = steer(page, olmo)
    assert "other edits" in page.find("#transcript").text
    page.press("Write again")
    assert page.texts("#written")[0].startswith(word)
    assert "other edits" not in page.find("#transcript").text


def test_a_verdict_holds_under_all_edits_that_are_on(served, page, olmo):
    page.type("#prompt", TEXT)
    word = steer(page, olmo)
    name = ablate_an_mlp(page)
    edits = [*olmo.steer(TEXT, toward=word, **HOW).edits, lfr.Ablate(name, position=LAST)]
    instead = olmo.generate(TEXT, edits=edits, max_new_tokens=3).tokens[0]
    assert (
        instead != word[0]
        and f"writes {visible(instead)}, not {word[0]}" in page.texts("#edits li")[0]
    )
    page.click("#edits li:nth-child(2) input")
    assert "Missed" not in page.find("#edits").text

    other = near(olmo, TEXT, 1, edits[:1]).text
    page.type("#toward", other)
    first, _, second = page.texts("#edits li")
    assert "Missed" in first and f"writes “{other}”" in second


def test_only_the_token_that_was_typed_is_followed(served, page, olmo):
    page.type("#prompt", "the city of")
    top = page.cells()
    for typed, offered in (("1984", ["␣", "1", "9", "8", "4"]), ("Rome", ["␣Rome"])):
        page.type("#follow", typed)
        assert "No token is spelt" in page.find("#matches").text and page.cells() == top
        assert page.texts("#matches button") == offered
    page.press("Follow ␣Rome")
    assert not page.texts("#matches *")
    for typed, token in (("␣Paris", " Paris"), ("a", "a"), ("#7", 7)):
        page.type("#follow", typed)
        reading = olmo.read("the city of", track=[token], **ALL)
        tour.assert_followed(page, reading.probability(token))


def test_a_word_without_its_space_is_followed_as_typed_and_its_twin_offered(page):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["Paris"])
    frame = lfr.LexFrame(tiny_model("llama"), tokenizer=tokenizer, progress=False)
    with serving(frame) as server:
        page.open(f"{server.address}#prompt=ab&method=logit")
        page.type("#follow", "Paris")
        assert page.texts("#legend") == ["The probability of Paris."]
        page.press("Follow ␣Paris instead")
        assert page.texts("#legend") == ["The probability of ␣Paris."] and not page.texts(
            "#matches *"
        )


@pytest.mark.parametrize("view", ["Where from", "Attention"])
def test_masking_every_source_is_refused(served, page, view):
    page.type("#prompt", "ab")
    page.press(view)
    page.press("Mask a (0)")
    page.press("Mask b (1)")
    assert "nothing to read" in page.find("#grid-error").text and not page.cells()
    page.click("#edits li:nth-child(2) input")
    assert page.cells() and not page.texts(".error")


def test_an_edit_follows_its_token_or_is_not_applied(served, page, olmo):
    page.open(f"{served.address}#prompt=ab Paris is of&second=xy Rome is of&hasSecond=true")
    page.drag(page.cell(1, 2, "second-grid"), page.cell(1, 2))
    page.type("#prompt", "xyz ab Paris is of")
    patch = lfr.Patch(1, "xy Rome is of", position=6, source_position=2)
    tour.assert_grid(page, olmo.read("xyz ab Paris is of", edits=[patch], **ALL))
    assert "at ␣Paris (6)" in page.find("#edits").text and "moved" in page.find("#edits").text

    page.type("#prompt", "b Paris is of ab Paris is of")  # the second has more of its neighbours
    assert "at ␣Paris (7)" in page.find("#edits").text
    for other in ("ab John is of", "qrstu Paris 123"):
        page.type("#prompt", other)
        tour.assert_grid(page, olmo.read(other, **ALL))
        assert "no longer has that ␣Paris" in page.find("#edits").text
    page.click("#chat")
    page.set("#length", "1")
    page.type("#prompt", "ab Paris is of")
    assert "Not applied: it was made on the plain prompt" in page.find("#edits").text
    assert not tour.run_script(page)[0]["reading"].info.edits


def test_a_patch_is_from_the_prompt_in_the_box(served, page, olmo):
    page.open(f"{served.address}#prompt=abc&second=xyz&hasSecond=true")
    assert "layer 3 from z (2) into c (2)" in page.find("#patching").text
    # A script types, so that neither a pause nor leaving the box can have it read first.
    retype = "document.getElementById('second-prompt').value = 'pq Rome'; patch.click()"
    page.driver.execute_script(retype)
    page.settle()
    tour.assert_grid(page, olmo.read("abc", edits=[lfr.Patch(3, "pq Rome")], **ALL))


def test_another_models_writing_edits_and_tokens_are_left_out(page, olmo, frame):
    with serving(olmo, token="first") as server:
        page.open(f"{server.address}#prompt={TEXT}")
        ablate_an_mlp(page)
        page.click("#continue")
        page.type("#follow", "a")
        written = page.texts("#written")
    with serving(olmo, port=server.port, token="first"):
        page.driver.refresh()
        page.settle()
        assert page.texts("#written") == written
    with serving(frame, port=server.port, token="second") as server:
        page.press("order 1")
        assert "Bearer" not in page.find("main").text
        page.type("#address", server.address)
        tour.assert_grid(page, frame.read(TEXT, positions="all"))
        assert not page.texts("#written") and not page.texts(".error")
        for place in ("#transcript", "#edits", "#matches"):
            assert olmo.read("a", method="logit").info.model in page.find(f"{place} .notice").text


def test_a_reply_keeps_its_marks(served, page, olmo):
    page.click("#chat")
    page.set("#length", "2")
    page.type("#prompt", "hi")
    name = ablate_an_mlp(page)
    page.press("Write again")
    page.type("#prompt", "more")
    page.click("#edits li button")
    page.click("#chat")
    page.click("#chat")
    earlier = page.texts(".turn:nth-child(2) .marks")[0]
    assert (
        f"Written under: Ablate {name} to zero" in earlier and "stopped before its end" in earlier
    )
    assert "other edits" in page.texts(".turn:nth-child(4)")[0]
    said = page.texts(".turn .text")
    page.set("#prefill", "so")
    page.set("#system", "be brief")
    assert page.texts(".turn .text")[:5] == ["be brief", *said[:4]]
    assert page.find("#transcript").text.count("another system prompt") == 2


def test_a_text_that_was_written_partly_under_an_edit_says_so(served, page):
    page.type("#prompt", TEXT)
    page.click("#continue")
    ablate_an_mlp(page)
    page.click("#continue")
    assert "Written in part under: Ablate" in page.find("#transcript").text


LONG = "abcdefghijklmnopqrstuvwxyz of"


def export(page, what, ending):
    page.pick("#export", what)
    return page.downloaded(tour.file_name(LONG, ending))


@pytest.mark.parametrize(
    "steps, name",
    [
        ("", "order0"),
        ("rank", "order0"),
        ("difference", "order0-difference"),
        ("compare", "comparison"),
    ],
)
def test_an_export_is_the_view_on_screen_for_the_whole_text(served, page, olmo, steps, name):
    page.type("#prompt", LONG)
    page.click(page.cell(2, 20))
    mlp = ablate_an_mlp(page)
    page.type("#follow", "␣Paris")
    if steps == "compare":
        page.click("#compare")
    elif steps:
        page.press({"rank": "Show rank", "difference": "Difference"}[steps])
    on_screen = page.cells(), page.texts("#cell code"), page.texts("#legend")[0]

    rows = [
        row
        for row in tour.listed_rows(export(page, "The numbers as CSV", f"{name}.csv"))
        if row["kind"] == "tracked" and row["method"] == "order0"
    ]
    before, after = (
        olmo.read(LONG, track=[" Paris"], edits=edits, **ALL).probability(" Paris").ravel()
        for edits in ([], [lfr.Ablate(mlp, position=23)])
    )
    assert_allclose([float(row["probability"]) for row in rows], after, atol=1e-5)
    if steps == "difference":
        assert_allclose(
            [float(row["probability_change"]) for row in rows], after - before, atol=1e-5
        )

    spy = """const write = CanvasRenderingContext2D.prototype.fillText; window.drawn = [];
        CanvasRenderingContext2D.prototype.fillText = function (...given) {
            drawn.push(given[0]); write.apply(this, given); }"""
    page.driver.execute_script(spy)
    assert imread(export(page, "The figure", f"{name}.png")).std() > 0.05
    drawn = "|".join(page.driver.execute_script("return drawn"))
    for column in zip(*on_screen[0], strict=True):
        assert "|".join(column[::-1]) in drawn
    assert steps == "compare" or "|a|0|" in drawn

    page.open(export(page, "The offline page", f"{name}.html").as_uri())
    assert (page.cells(), page.texts("#cell code")) == on_screen[:2]
    assert page.texts("#legend")[0] in on_screen[2] and "the unedited layers" in on_screen[2]
    page.press("Earlier positions")
    assert page.cells() != on_screen[0]


def test_the_explained_token_stays_after_an_edit(served, page, olmo):
    page.type("#prompt", TEXT)
    page.click(page.cell(4, LAST))
    name = ablate_an_mlp(page)
    old = olmo.read(TEXT, method="logit")
    token, edits = int(old.output_ids[0, 0]), [lfr.Ablate(name)]
    new = olmo.read(TEXT, method="logit", edits=edits, track=[token])
    assert new.output_ids[0, 0] != token
    assert page.texts("#panel h3")[0].startswith(f"Effects on {visible(old.output_tokens[0, 0])}w")
    said = page.texts("#fate")[0]
    assert f"{old.output_probs[0, 0]:.3f} without" in said
    after = float(said.partition(", and ")[2].split()[0])
    assert after == pytest.approx(new.probability(token)[-1, 0], abs=6e-4)
