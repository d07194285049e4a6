"""The live page, in headless Chromium, over a tiny model."""

import threading
import time
from urllib.parse import quote

import page_tour as tour
import pytest
from live_page import serving
from numpy.testing import assert_allclose
from selenium.webdriver import Keys

import lexframe_remote as lfr
from lexframe_remote.context import current
from lexframe_remote.views.text import visible

TEXT = "the city of ab"


@pytest.fixture(scope="module")
def olmo(folder):
    return lfr.LexFrame(folder, progress=False)


@pytest.fixture
def server(olmo, folder, page):
    with serving(olmo, {"model": folder}) as server:
        page.open(server.address)
        yield server
        assert not page.crashes()
        page.driver.get("about:blank")


def test_a_whole_tour(server, page, olmo):
    tour.read_and_follow(page, olmo, TEXT, "Paris")
    head = tour.inspect(page, olmo, TEXT)
    edits = tour.intervene(page, olmo, TEXT, head, "a town in", "Paris")
    reading = tour.write_on(page, olmo, TEXT, edits, 3)
    tour.take_away(page, olmo, reading)
    page.pick("#export", "The figure")
    assert page.downloaded("read.png").read_bytes().startswith(b"\x89PNG")
    page.pick("#export", "The offline page")
    offline = page.downloaded("read.html")
    assert {url.split("/")[2] for url in page.requested()} == {f"127.0.0.1:{server.port}"}

    page.click("#edits input")
    assert "other edits" in page.find("#reply").text
    page.driver.back()
    page.driver.refresh()
    page.settle()
    tour.assert_grid(page, reading)
    assert page.find("#prompt").get_property("value") == TEXT
    page.open(offline.as_uri())
    tour.assert_grid(page, reading)


@pytest.mark.parametrize("view", ["Where from", "What caused it", "Attention"])
def test_the_script_gives_each_views_numbers(server, page, view):
    page.type("#prompt", TEXT)
    page.press(view)
    names = tour.run_script(page)[0]
    values = {
        "Where from": lambda: names["ledger"].sources.sum(0),
        "What caused it": lambda: names["attribution"].head_effects.ravel(),
        "Attention": lambda: names["attention"]["2.0"][-1],
    }[view]()
    assert_allclose(page.numbers(".findings .value")[0], max(values, key=abs), atol=6e-3)


def test_a_chat(server, page, olmo):
    page.click("#chat")
    messages = []
    for text in ("hi", "more"):
        page.find("#prompt").send_keys(text, Keys.ENTER)
        page.until(lambda: page.texts("#written"))
        page.driver.execute_script("document.getElementById('stop').click()")
        page.settle()
        messages.append({"role": "user", "content": text})
        reply = olmo.generate(messages, max_new_tokens=len(page.texts("#tokens .written")))
        assert page.texts("#tokens span") == list(map(visible, olmo.tokenize(reply).tokens))
        messages.append({"role": "assistant", "content": page.texts("#written")[0]})


def test_text_stays_text(server, page, olmo):
    text = "<img src=x onerror=alert(1)>\"'''\\\n#&%{0}');raise SystemExit#"
    page.open(f"{server.address}#prompt={quote(text)}&second={quote(text)}&hasSecond=true")
    page.click("#patch")
    page.type("#toward", text.replace("\n", ""))
    assert not page.texts("img") and "<img" in page.find("#edits").text
    assert tour.run_script(page)[0]["reading"].prompt.text == text


def test_typing_is_read_without_enter_and_long_texts_turn_pages(server, page, olmo):
    text = "abcdefghijklmnopqrstuvwxyz0123456789"
    page.find("#prompt").clear()
    page.find("#prompt").send_keys(text)
    page.until(lambda: "".join(page.texts("#tokens span")).endswith("789"))
    page.settle()
    tour.assert_grid(page, olmo.read(text, positions="-24:"))
    page.click(page.cell(2, 0))
    page.keys(Keys.ARROW_LEFT)
    tour.assert_grid(page, olmo.read(text, positions=":-24"))
    assert page.driver.switch_to.active_element.get_attribute("aria-selected") == "true"


def test_errors_show_where_they_arose(server, page, olmo):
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
    page.open(f"{server.address}#prompt=abc&edits=[&layer=99")
    assert "could not be read" in page.find("#page-error").text and page.cells()


def test_the_logit_lens_shows_while_slow_work_can_be_stopped(server, page, olmo, monkeypatch):
    call, stopped = server.session.call, threading.Event()

    def slow(operation, sent):
        while sent.get("method") == "order1" and not stopped.wait(0.01):
            current().report("In NDIF's queue", 0.25)
            try:
                current().check()
            except lfr.Stopped:
                stopped.set()
                raise
        return call(operation, sent)

    monkeypatch.setattr(server.session, "call", slow)
    page.find("#prompt").clear()
    page.find("#prompt").send_keys(TEXT, Keys.ENTER)
    page.until(lambda: "queue" in page.find("#status").text)
    assert page.find("#progress").get_property("value") == 0.25
    tour.assert_grid(page, olmo.read(TEXT, method="logit", positions="all"))
    assert "until order 1 is ready" in page.find("#meaning").text
    page.click("#stop")
    assert stopped.wait(30)
    page.press("Try again")
    tour.assert_grid(page, olmo.read(TEXT, positions="all"))


def test_a_typed_token_does_not_wait_behind_slow_work(server, page, olmo, monkeypatch):
    call, has_begun = server.session.call, threading.Event()

    def endless(operation, sent):
        while sent.get("method") == "order1" and not sent.get("track"):
            has_begun.set()
            current().check()
            time.sleep(0.01)
        return call(operation, sent)

    monkeypatch.setattr(server.session, "call", endless)
    page.find("#prompt").clear()
    page.find("#prompt").send_keys(TEXT, Keys.ENTER)
    assert has_begun.wait(30)
    page.type("#follow", "Paris")
    reading = olmo.read(TEXT, positions="all", track=[lfr.Answer("Paris")])
    tour.assert_followed(page, reading.tracked_probability[..., 0])
    assert f"followed={reading.tracked_ids[0]}" in page.driver.current_url


def test_a_restart(page, olmo):
    with serving(olmo, token="first") as server:
        page.open(server.address)
    page.type("#prompt", TEXT)
    assert "does not answer" in page.find("#prompt-error").text
    with serving(olmo, port=server.port, token="second") as server:
        page.press("Try again")
        page.type("#address", server.address)
        tour.assert_grid(page, olmo.read(TEXT, positions="all"))
    with serving(olmo, port=server.port, token="third") as server:
        old = page.driver.current_window_handle
        page.driver.switch_to.new_window()
        page.open(server.address)
        page.driver.close()
        page.driver.switch_to.window(old)
        page.press("order 0")  # the new tab has passed its token on
        tour.assert_grid(page, olmo.read(TEXT, order=0, positions="all"))
