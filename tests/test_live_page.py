"""The live page, in headless Chromium, over a tiny model."""

import json
from urllib.parse import quote, urlencode

import page_tour as tour
import pytest
from live_page import serving, slowed
from numpy.testing import assert_allclose
from selenium.webdriver import Keys

import lexframe_remote as lfr
from lexframe_remote.views.text import visible

TEXT = "the city of ab"


def test_a_whole_tour(served, page, olmo):
    tour.read_and_follow(page, olmo, TEXT, "Paris")
    head = tour.inspect(page, olmo, TEXT)
    edits = tour.intervene(page, olmo, TEXT, head, "a town in", "Paris")
    reading = tour.write_on(page, olmo, TEXT, edits, 3)
    tour.take_away(page, olmo, TEXT, reading)
    page.pick("#export", "The figure")
    assert page.downloaded(tour.file_name(TEXT, "order0.png")).read_bytes().startswith(b"\x89PNG")
    page.pick("#export", "The offline page")
    offline = page.downloaded(tour.file_name(TEXT, "order0.html"))
    assert {url.split("/")[2] for url in page.requested()} == {f"127.0.0.1:{served.port}"}

    page.click("#edits input")
    assert "other edits" in page.find("#transcript").text
    page.driver.back()
    page.driver.refresh()
    page.settle()
    tour.assert_grid(page, reading)
    assert page.find("#prompt").get_property("value") == TEXT
    page.open(offline.as_uri())
    tour.assert_grid(page, reading)


@pytest.mark.parametrize("view", ["Where from", "What caused it", "Attention"])
def test_the_script_gives_each_views_numbers(served, page, view):
    page.type("#prompt", TEXT)
    page.press(view)
    names = tour.run_script(page)[0]
    values = {
        "Where from": lambda: names["ledger"].sources.sum(0),
        "What caused it": lambda: names["attribution"].head_effects.ravel(),
        "Attention": lambda: names["attention"]["2.0"][-1],
    }[view]()
    assert_allclose(page.numbers(".findings .value")[0], max(values, key=abs), atol=6e-3)


def test_a_chat(served, page, olmo):
    tour.chat(page, olmo)
    assert "Prefilled with “so”" in page.texts(".turn .marks")[0]
    word = page.driver.find_elements("css selector", ".turn:nth-child(2) .word")[1]
    page.click(word)
    position = olmo.find(
        [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hi"}], "hi"
    )[1]
    assert page.texts("#cell")[0].startswith(f"Layer 3, position {position} i")


def test_a_temperature_draws_other_texts_and_says_so(served, page, olmo):
    page.type("#prompt", TEXT)
    page.click("#continue")
    greedy = page.texts("#written")
    page.set("#temperature", "5")
    page.set("#length", "6")
    page.press("Write again")
    assert 0 < len(page.texts("#tokens .written")) <= 6
    assert not greedy[0].startswith(page.texts("#written")[0])
    assert "Sampled at temperature 5." in page.find("#transcript").text


def test_two_prompts(served, page, olmo):
    tour.two_prompts(page, olmo, TEXT, "the city is xy")
    for view, call in (("Patching map", "patch"), ("Circuit", "circuit")):
        page.press(view)
        page.pick("#export", "The figure")
        assert page.downloaded(tour.file_name(TEXT, f"{call}.png")).stat().st_size > 10_000
        page.pick("#export", "The offline page")
        assert "saved/" in page.downloaded(tour.file_name(TEXT, f"{call}.html")).read_text()


def test_several_followed_tokens_more_top_ones_and_other_shades(served, page, olmo):
    page.type("#prompt", TEXT)
    page.press("More")
    page.click("#panel input")
    reading = olmo.read(TEXT, order=0, positions="all", top_k=20, words_only=True)
    tour.assert_grid(page, reading)
    assert page.texts("#top th") == list(map(visible, reading.tokens[3, -1]))
    for title, nats in (("KL", reading.kl), ("entropy", reading.entropy)):
        page.pick("#paging select", f"Shade: {title}")
        shade = page.style(page.cell(1, 2), "--shade")
        assert float(shade) == pytest.approx(nats[1, 2] / 8, abs=1e-3)
    for token in ("␣Paris", "a", "␣Rome", "b", "c"):
        page.type("#follow", token)
    assert "4 tokens at most" in page.find("#told").text
    page.press("Show a")
    reading = olmo.read(TEXT, order=0, positions="all", track=["a"])
    tour.assert_followed(page, reading.probability("a"))
    assert len(page.texts("svg[aria-label='Rank by layer'] .curve")) == 4


def test_text_stays_text(served, page, olmo):
    text = "<img src=x onerror=alert(1)>\"'''\\\n#&%{0}');raise SystemExit#"
    page.open(f"{served.address}#prompt={quote(text)}&second={quote(text)}&hasSecond=true")
    page.click("#patch")
    page.type("#toward", text.replace("\n", ""))
    assert not page.texts("img") and "<img" in page.find("#edits").text
    assert tour.run_script(page)[0]["reading"].prompt.text == text


def test_typing_is_read_without_enter_and_long_texts_turn_pages(served, page, olmo):
    text = "abcdefghijklmnopqrstuvwxyz0123456789"
    page.find("#prompt").clear()
    page.find("#prompt").send_keys(text)
    page.until(lambda: "".join(page.texts("#tokens span")).endswith("789"))
    page.settle()
    tour.assert_grid(page, olmo.read(text, order=0, positions="-24:"))
    page.click(page.cell(2, 0))
    page.keys(Keys.ARROW_LEFT)
    tour.assert_grid(page, olmo.read(text, order=0, positions=":-24"))
    assert page.driver.switch_to.active_element.get_attribute("aria-selected") == "true"


def test_errors_show_where_they_arose(served, page, olmo):
    page.type("#prompt", TEXT)
    page.type("#toward", "x")
    page.pick("#more-methods", "tuned lens")
    assert "lexframe fit" in page.find("#grid-error").text
    page.press("order 0")
    page.type("#prompt", "a")
    assert "Not applied" in page.find("#edits").text and not page.texts(".error")
    page.driver.execute_script("document.getElementById('prompt').value = '1 '.repeat(9999)")
    page.click("#read")
    assert "Shorten" in page.find("#prompt-error").text
    assert len(page.find("#prompt").get_property("value")) == 19998
    page.open(f"{served.address}#prompt=abc&edits=[&layer=99")
    assert "could not be read" in page.find("#told").text and page.cells()


def test_the_logit_lens_shows_while_slow_work_can_be_stopped(served, page, olmo):
    stand_in = olmo.read(TEXT, method="logit", positions="all")
    with slowed(served, lambda _, sent: sent.get("method") == "order0") as slow:
        page.find("#prompt").clear()
        page.find("#prompt").send_keys(TEXT, Keys.ENTER)
        page.until(lambda: "queue" in page.find("#status").text)
        assert page.find("#progress").get_property("value") == 0.25
        tour.assert_grid(page, stand_in)
        assert "until order 0 is ready" in page.find("#meaning").text
        page.click("#stop")
        assert slow.stopped.wait(30)
        assert "until" not in page.find("#meaning").text and page.texts(".error")[0].startswith(
            "Stopped. Try"
        )
    page.press("Try again")
    tour.assert_grid(page, olmo.read(TEXT, order=0, positions="all"))


def test_a_typed_token_does_not_wait_behind_slow_work(served, page, olmo):
    with slowed(
        served, lambda _, sent: sent.get("method") == "order0" and not sent.get("track")
    ) as slow:
        page.find("#prompt").clear()
        page.find("#prompt").send_keys(TEXT, Keys.ENTER)
        assert slow.begun.wait(30)
        page.type("#follow", " Paris")
    reading = olmo.read(TEXT, order=0, positions="all", track=[" Paris"])
    tour.assert_followed(page, reading.tracked_probability[..., 0])


def test_an_address_of_an_earlier_release_opens(served, page, olmo):
    edit = {
        "change": {"kind": "Mask", "layer": "1.2", "sources": 1},
        "position": 4,
        "isOn": True,
        "isOnward": False,
    }
    old = {
        "prompt": TEXT,
        "followed": 7,
        "edits": json.dumps([edit]),
        "written": "[5]",
        "writtenUnder": "",
    }
    page.open(f"{served.address}#{urlencode(old)}")
    edits = [lfr.Mask("1.2", 1, position=4)]
    reading = olmo.read(TEXT, order=0, positions="all", track=[7], edits=edits)
    tour.assert_followed(page, reading.probability(7))
    assert "Mask h (1) from 1.2 at ␣of (4)" in page.find("#edits").text
    assert "another model" in page.find("#transcript").text and not page.find("#told").text


def test_a_restart(page, olmo):
    with serving(olmo, token="first") as server:
        page.open(server.address)
    page.type("#prompt", TEXT)
    assert "does not answer" in page.find("#prompt-error").text
    with serving(olmo, port=server.port, token="second") as server:
        page.press("Try again")
        page.type("#address", server.address)
        tour.assert_grid(page, olmo.read(TEXT, order=0, positions="all"))
    with serving(olmo, port=server.port, token="third") as server:
        old = page.driver.current_window_handle
        page.driver.switch_to.new_window()
        page.open(server.address)
        page.driver.close()
        page.driver.switch_to.window(old)
        page.press("order 1")  # the new tab has passed its token on
        tour.assert_grid(page, olmo.read(TEXT, order=1, positions="all"))
