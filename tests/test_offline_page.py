"""The page that ``--html`` writes, in headless Chromium."""

import numpy as np
from numpy.testing import assert_allclose
from selenium.webdriver import Keys
from test_views import HOSTILE, with_tokens

import lexframe_remote as lfr
from lexframe_remote.views.text import visible

shown = np.vectorize(visible)


def test_the_page(frame, page, tmp_path):
    found, path = frame.compare("the city of", positions="all"), tmp_path / "page.html"
    lfr.Comparison(found | {"logit": with_tokens(found["logit"], HOSTILE)}).save_html(path)
    page.open(path.as_uri())
    reading = found["order1"]
    assert page.cells() == shown(reading.tokens[..., 0]).tolist()

    page.click(page.cell(1, 2))
    assert page.texts("#top th") == list(map(visible, reading.tokens[1, 2]))
    assert_allclose(page.numbers("#top td:last-child"), reading.probs[1, 2], atol=6e-4)

    page.keys(Keys.ARROW_UP, Keys.ARROW_LEFT, Keys.ENTER)
    assert page.texts("#cell")[0].startswith("Layer 2, position 1")
    token = reading.ids[2, 1, 0]
    followed = frame.read("the city of", positions="all", track=[token]).probability(token)
    cells, is_listed = np.array(page.cells()), (reading.ids == token).any(-1)
    assert (cells[~is_listed] == "-").all()
    assert_allclose(cells[is_listed].astype(float), followed[is_listed], atol=6e-4)

    page.keys(Keys.ESCAPE)
    page.press("logit lens")
    assert [row[0] for row in page.cells()] == list(map(visible, HOSTILE)) and not page.texts(
        "#grid b"
    )
    assert page.requested() == {path.as_uri()} and not page.crashes()


def test_it_opens_on_a_tracked_tokens_rank_and_turns_pages(frame, page, tmp_path):
    reading = frame.read("abcdefghijklmnopqrstuvwxyz0123", positions="all", track=[" Paris"])
    reading.save_html(tmp_path / "page.html")
    page.open((tmp_path / "page.html").as_uri())
    later = page.cells()
    page.press("Earlier positions")
    ranks = reading.rank(" Paris")
    assert (np.hstack([page.cells(), later]).astype(float) == ranks).all()
    assert (reading.plot().axes[0].images[0].get_array() == ranks).all()


def test_several_prompts_and_a_method_without_probabilities(lexframe, folder, page, tmp_path):
    (tmp_path / "prompts.txt").write_text("one\nthe city\n")
    lexframe(f"read --model {folder} --input prompts.txt --method carrier --html page.html")
    page.open((tmp_path / "page.html").as_uri())
    page.pick("#prompts", "2. the city")
    assert page.texts("#text") == ["the city"] and page.texts("#top td:last-child")[0] == "#1"
    assert "Words that stand out" in page.find("#panel").text and not page.crashes()
