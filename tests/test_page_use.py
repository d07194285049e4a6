"""The live page neither misleads nor sticks: its messages, its keys, and a small screen."""

from contextlib import ExitStack

import page_tour as tour
import pytest
from live_page import serving, slowed
from selenium.webdriver import Keys
from tiny_models import tiny_model, tiny_tokenizer

import lexframe_remote as lfr
from lexframe_remote.views.text import labels_of, pieces_of, visible

TEXT = "the city of ab"
# The least contrast of any text with what lies behind it, as WCAG reckons it.
LEAST_CONTRAST = """
const pen = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
function luminance(...colours) {
  for (const colour of colours) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
  const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((v) => v / 255)
    .map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
  return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
}
const found = [...document.querySelectorAll("body *:not(:disabled)")].flatMap((each) => {
  const hasText = [...each.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
  if (!each.checkVisibility() || !(hasText || each.placeholder)) return [];
  const behind = [];
  for (let at = each; at; at = at.parentElement)
    behind.unshift(getComputedStyle(at).backgroundColor);
  const style = getComputedStyle(each, each.placeholder && "::placeholder");
  const ink = luminance(...behind, each instanceof SVGElement ? style.fill : style.color);
  return [[Math.max(ink / luminance(...behind), luminance(...behind) / ink), each.outerHTML]];
});
return found.sort((a, b) => a[0] - b[0])[0];
"""


def box_of(page, selector):
    return page.driver.execute_script(
        "return arguments[0].getBoundingClientRect()", page.find(selector)
    )


def test_a_message_goes_with_its_cause(served, page, monkeypatch):
    page.type("#follow", "#99999")
    assert "no token id" in page.find("#matches").text
    page.find("#follow").send_keys(Keys.CONTROL, "a", Keys.NULL, Keys.DELETE)
    page.until(lambda: not page.texts("#matches *"))
    with monkeypatch.context() as broken:
        broken.setattr(served.session, "call", lambda *_: 1 / 0)
        page.pick("#export", "The numbers as CSV")
    assert "ZeroDivisionError" in page.find("#told").text
    page.press("order 1")
    assert not page.find("#told").text and not page.texts(".error")


def test_in_a_comparison_a_warning_hides_no_error(served, page):
    page.type("#prompt", "the city ")
    page.click("#compare")
    page.pick("#more-methods", "tuned lens")
    assert page.texts("#grid-error .error")[0].startswith("tuned lens: ")
    assert len(page.texts("#grid-error .notice")) == 1


def test_a_comparison_dims_no_finished_column_and_keeps_each_number_with_its_token(
    served, page, olmo
):
    page.type("#prompt", TEXT)
    page.click("#compare")
    with slowed(served, lambda _, sent: sent.get("method") == "order2") as slow:
        page.find("button[aria-label='order 2']").click()
        assert slow.begun.wait(30) and page.cells()[0][3] == "…"
        assert page.find("#grid").get_attribute("aria-busy") == "false"
    page.settle()
    cell, number = (
        box_of(page, f"[data-row='2'][data-column='0']{each}") for each in ("", " small")
    )
    assert number["left"] - cell["left"] < cell["right"] - number["right"]
    page.click(page.cell(2, 0))
    page.keys(Keys.PAGE_UP)
    page.press("Earlier positions")
    tops = olmo.read(TEXT, method="logit", positions=-3).tokens[:, 0, 0]
    assert [row[0] for row in page.cells()] == list(map(visible, tops))


def test_without_a_prompt_the_edits_still_follow_their_buttons(served, page):
    page.type("#prompt", TEXT)
    for word in ("a", "b"):
        page.type("#toward", word)
    page.type("#prompt", "")
    assert [("no text" in each) for each in page.texts("#edits li")] == [True, True]
    page.click("#edits li button")
    assert len(page.texts("#edits li")) == 1 and "“b”" in page.find("#edits").text
    page.type("#toward", "c")
    assert "no text to steer" in page.find("#told").text and len(page.texts("#edits li")) == 1


def test_a_step_that_can_do_nothing_says_so(served, page, olmo):
    page.type("#prompt", "")
    for button, words in [
        ("#continue", "Type a prompt"),
        ("#read", "Type a prompt"),
        ("#copy", "nothing to take"),
    ]:
        page.click(button)
        assert words in page.find("#told").text
    page.click("#chat")
    for button, words in [("#continue", "Send a message"), ("#read", "Write a message")]:
        page.click(button)
        assert words in page.find("#told").text

    end = int(olmo.generate(TEXT, max_new_tokens=1).ids[0])
    served.session.speller.stop_ids = [end]
    page.open(f"{served.address}#prompt={TEXT}")
    page.click("#continue")
    assert "ended here" in page.find("#transcript").text and not page.find("#told").text
    page.click("#continue")
    assert "has ended its text" in page.find("#told").text


def test_unticking_chat_loses_neither_text(served, page):
    page.type("#prompt", TEXT)
    page.click("#continue")
    written = page.texts("#written")
    page.click("#chat")
    page.set("#length", "2")
    page.type("#prompt", "hi")
    said = page.texts(".turn")
    page.click("#chat")
    assert page.texts("#written") == written
    page.click("#chat")
    assert page.texts(".turn") == said and len(said) == 2
    page.click("#new-chat")
    assert not page.texts(".turn")


@pytest.mark.parametrize("is_remote", [False, True])
def test_an_export_does_not_wait_behind_a_calibration(page, olmo, is_remote, monkeypatch):
    with serving(olmo) as server, slowed(server, lambda name, _: name == "calibration") as slow:
        about = server.session.about
        monkeypatch.setattr(server.session, "about", lambda: about() | {"remote": is_remote})
        page.driver.get(f"{server.address}#prompt=abc")
        assert slow.begun.wait(30)
        page.find("#export summary").click()
        page.find("#export button").click()
        assert {row["method"] for row in tour.listed_rows(page.downloaded("abc.logit.csv"))} == {
            "logit"
        }
        page.driver.get("about:blank")


def test_it_opens_on_what_the_state_holds_and_says_where_the_answer_arrives(served, page, olmo):
    page.type("#prompt", TEXT)
    answer = olmo.read(TEXT, method="logit").output_ids[0, 0]
    reading = olmo.read(TEXT, order=0, track=[answer])
    layer = reading.first_layer(answer, settled=True)[0]
    assert page.texts("#meaning b")[0] == "order 0. "
    assert (
        f"{visible(reading.tracked_tokens[0])} is on top from layer {layer:.0f} on"
        in page.texts("#arrival")[0]
    )


def test_a_rare_token_is_no_grid_of_zeros_and_has_one_colour(served, page, olmo):
    page.type("#prompt", TEXT)
    rare = int(olmo.read(TEXT, order=0, top_k=300).ids[2, 0, -1])
    page.type("#follow", f"#{rare}")
    probability = olmo.read(TEXT, order=0, track=[rare]).probability(rare)[2, 0]
    assert probability < 5e-4 and float(page.cells()[2][-1]) == pytest.approx(probability, rel=0.5)
    cell, curve = page.cell(2, 0), page.find(".curve")
    assert page.style(cell, "--tone") == page.style(curve, "--tone") != ""


def test_the_keys(served, page):
    page.type("#prompt", TEXT)
    page.type("#follow", "a")
    page.click("#toward")
    page.keys(Keys.ESCAPE)
    assert not page.texts("#followed *")

    page.find("#examples summary").send_keys(Keys.ARROW_DOWN)
    page.keys(Keys.ARROW_DOWN, Keys.ARROW_DOWN, Keys.ARROW_DOWN)
    assert page.find("#prompt").get_property("value") == TEXT
    page.keys(Keys.ENTER)
    assert page.find("#prompt").get_property("value").startswith("river")

    page.keys(Keys.TAB, Keys.ARROW_LEFT, Keys.ARROW_LEFT)
    assert page.texts("#cell code") == ["o"] == [page.focused().text]


def test_the_focus_outlasts_its_button(served, page):
    page.type("#prompt", TEXT)
    page.press("What caused it")
    name = f"Ablate {page.texts('.findings + .findings th')[0]}"
    page.find(f"[aria-label='{name}']").send_keys(Keys.ENTER)
    page.settle()
    assert page.driver.execute_script("return panel.contains(document.activeElement)")
    page.find("#edits li button").send_keys(Keys.ENTER)
    page.settle()
    page.keys(Keys.TAB)
    assert page.focused().get_attribute("id") == "toward"


def test_a_composing_enter_sends_nothing_and_held_keys_do_not_flood_the_history(served, page):
    page.click("#chat")
    page.find("#prompt").send_keys("ni")
    enter = "new KeyboardEvent('keydown', {key: 'Enter', keyCode: 229, cancelable: true})"
    page.driver.execute_script(f"document.getElementById('prompt').dispatchEvent({enter})")
    assert not page.texts(".turn")
    page.click("#chat")
    page.click(page.cell(0, 0))
    like_safari = """let writes = 0;
        for (const name of ["pushState", "replaceState"]) {
            const write = history[name].bind(history);
            history[name] = (...given) => {
                if (++writes > 20) throw Error("too many");
                write(...given);
            };
        }
        for (let n = 0; n < 151; n++) document.activeElement.dispatchEvent(
            new KeyboardEvent("keydown", {key: n % 2 ? "ArrowDown" : "ArrowUp", bubbles: true}));"""
    page.driver.execute_script(like_safari)
    page.until(lambda: "layer=1" in page.driver.current_url)


@pytest.mark.parametrize("width", [390, 740])
def test_on_a_narrow_screen_the_cell_stays_in_sight_and_the_boxes_are_wide(served, page, width):
    with page.sized(width, 800):
        page.pick("#examples", "Two facts, to patch")
        for view in ("Tokens", "What caused it", "Attention"):
            page.press(view)
            page.click(page.cell(0, 3))
            assert 0 < box_of(page, "#cell")["top"] < box_of(page, "#tabs")["bottom"] < 700
            for part in ("html", "main", "aside"):
                assert page.find(part).get_property("scrollWidth") <= width
        for box in ("#prompt", "#second-prompt", "#toward"):
            assert box_of(page, box)["width"] > 300


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_all_text_is_legible(served, page, theme):
    page.driver.execute_script(f"document.documentElement.style.colorScheme = '{theme}'")
    page.type("#prompt", TEXT)
    page.click("#continue")
    for token in "abcd":
        page.type("#follow", token)
    page.press("Show rank")
    page.type("#toward", "x")
    for view in ("Tokens", "Where from", "What caused it", "Attention"):
        page.press(view)
        contrast, where = page.driver.execute_script(LEAST_CONTRAST)
        assert contrast > 3.5, where


def test_a_character_of_several_tokens_shows_and_text_runs_its_own_way(served, page):
    page.open(f"{served.address}#prompt=שלום😀")
    assert (
        page.texts("#tokens span")[-4:]
        == ["😀…", "…😀…", "…😀…", "…😀"]
        == page.texts("#grid tfoot span")[-4:]
    )
    assert page.find("#prompt").value_of_css_property("direction") == "rtl"


def test_bytes_that_make_no_character_stay_bytes():
    tokens = ["\\xe4\\xbd", "\\xa0\\xe5", "\\xa5\\xbd", "\\xe4", "x", "\\xa8"]
    assert "".join(pieces_of(tokens)) == "你好\\xe4x\\xa8"
    assert labels_of(tokens) == ["你…", "…你好…", "…好", "\\xe4", "x", "\\xa8"]


def test_a_model_that_is_changed_under_the_page_is_read_anew(page):
    model = tiny_model("llama").requires_grad_(False)
    frame = lfr.LexFrame(model, tokenizer=tiny_tokenizer(), progress=False)
    with serving(frame) as server:
        page.open(f"{server.address}#prompt=abc&method=logit")
        page.click("#continue")
        model.lm_head.weight.neg_()
        page.driver.execute_script("dispatchEvent(new Event('focus'))")
        page.settle()
        tour.assert_grid(page, frame.read("abc", method="logit", positions="all"))
        assert "before it changed" in page.find("#transcript").text


def test_a_question_gives_way_to_a_notebooks_cell_and_is_asked_again(served, page, olmo):
    page.type("#prompt", TEXT)
    with ExitStack() as cell:
        with slowed(served, lambda _, sent: sent.get("method") == "order2") as slow:
            page.find("button[aria-label='order 2']").click()
            assert slow.begun.wait(30)
            cell.enter_context(served.worker.page_paused())
        page.until(lambda: "notebook's cell" in page.find("#status").text)
        assert slow.stopped.is_set() and not page.texts(".error")
    page.settle()
    tour.assert_grid(page, olmo.read(TEXT, order=2, positions="all"))
