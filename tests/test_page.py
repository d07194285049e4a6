"""The HTML page in headless Chromium."""

import json
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from test_views import HOSTILE, with_tokens

import lexframe_remote as lfr
from lexframe_remote.views.text import visible

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--window-size=1200,800"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def browser(tmp_path):
    if not shutil.which("chromedriver"):
        (pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip)(
            "install chromium-driver"
        )
    options = webdriver.ChromeOptions()
    for flag in [
        *FLAGS,
        f"--user-data-dir={tmp_path / 'profile'}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"performance": "ALL", "browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def test_the_page(frame, browser, tmp_path):
    found = frame.compare("the city of", positions="all")
    lfr.Comparison(found | {"logit": with_tokens(found["logit"], HOSTILE)}).save_html(
        tmp_path / "page.html"
    )
    browser.get("about:blank")
    browser.get_log("performance")
    browser.get((tmp_path / "page.html").as_uri())

    def each(selector):
        return browser.find_elements("css selector", selector)

    def texts(selector):
        return [item.get_attribute("textContent") for item in each(selector)]

    reading, columns = found["order1"], len(found["order1"].positions)
    assert texts("#grid td") == [visible(each) for each in reading.tokens[..., 0].ravel()]

    ActionChains(browser).move_to_element(each("#grid td")[columns + 2]).perform()
    assert texts("#details td")[::2] == list(map(visible, reading.tokens[1, 2]))

    each("#grid td")[-1].click()
    followed = frame.read("the city of", track=[reading.ids[-1, -1, 0]]).tracked_probability[
        :, 0, 0
    ]
    for text, probability in zip(texts("#following td")[1::2], followed, strict=True):
        assert (
            probability < float(text[1:]) if "<" in text else abs(probability - float(text)) < 1e-3
        )

    ActionChains(browser).send_keys(Keys.ARROW_UP, Keys.ARROW_LEFT, Keys.ESCAPE).perform()
    assert texts("#details h2") == [f"Layer 3, position {columns - 2}"] and not each(
        "#following td"
    )
    ActionChains(browser).send_keys(Keys.ENTER).perform()
    assert texts("#following h2")[0].startswith(visible(reading.tokens[3, -2, 0]))

    each("#methods button")[0].click()
    assert texts("#grid td")[::columns] == list(map(visible, HOSTILE)) and not each("b")

    events = [json.loads(each["message"])["message"] for each in browser.get_log("performance")]
    urls = {
        event["params"]["request"]["url"]
        for event in events
        if event["method"] == "Network.requestWillBeSent"
    }
    assert {url for url in urls if not url.startswith(("data:", "chrome"))} == {
        (tmp_path / "page.html").as_uri()
    }
    assert not browser.get_log("browser")


def test_it_opens_on_a_tracked_tokens_rank_and_wraps(frame, browser, tmp_path):
    reading = frame.read("abcdefghijklmnopqrst", positions="all", track=[" Paris"])
    reading.save_html(tmp_path / "page.html")
    browser.get((tmp_path / "page.html").as_uri())
    cells = browser.execute_script(
        "return [...document.querySelectorAll('#grid td')].map(c => +c.textContent)"
    )
    ranks = reading.rank(" Paris")
    assert cells == [*ranks[:, :10].ravel(), *ranks[:, 10:].ravel()]
    assert (reading.plot().axes[0].images[0].get_array() == ranks).all()
