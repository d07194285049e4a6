"""Carriers, words, and the recall of unspoken concepts."""

import json
from dataclasses import replace

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from tiny_models import DEPTH, VOCABULARY, WIDTH, random_ids, tiny_model, tiny_tokenizer

import lexframe_remote as lfr
from lexframe_remote.studies.concept_items import concept_sets

IDS, TEXT = random_ids(6), random_ids(11, seed=3)
EVERYTHING = {"positions": [0, 3, 5], "top_k": VOCABULARY}


def in_a_text(model, text, layer, x, scale):
    def move(states):
        states = states.clone()
        if scale is None:
            states[0, -1] = x
        else:
            states[0, 4:] += scale * x
        return states

    final = reference.run(model, text, [reference.on_state(model, layer, move)])[0][-1, 0]
    return (
        final[-1] if scale is None else (final - reference.run(model, text)[0][-1, 0])[4:].mean(0)
    )


@pytest.mark.parametrize("method", ["carrier", "broadcast"])
def test_a_state_in_another_text_is_that_of_hooks(each_family, method):
    frame, model = each_family
    reading = frame.read(IDS, method=method, carrier=TEXT, **EVERYTHING)
    states, scale = reference.run(model, IDS)[0][:, 0], 0.1 if method == "broadcast" else None
    for layer, (j, t) in zip(
        range(DEPTH + 1), [(1, 3), (2, 5), (0, 0), (2, 5), (1, 3)], strict=True
    ):
        expected = reference.probabilities(
            model, in_a_text(model, TEXT, layer, states[layer, t], scale)
        )
        assert_allclose(reference.whole_distribution(reading)[layer, j], expected, atol=2e-4)


@pytest.mark.parametrize("method", ["carrier", "broadcast"])
def test_a_carrier_needs_no_calibration_and_keeps_to_a_small_budget(frame, home, method):
    small = lfr.LexFrame(tiny_model("llama"), tokenizer=tiny_tokenizer(), memory_budget="300kB")
    found = [each.read(IDS, method=method, **EVERYTHING) for each in (small, frame)]
    assert_allclose(*map(reference.whole_distribution, found), atol=2e-4)
    assert found[0].info.calibration_rank is None and not list(home.rglob("*calibration*"))


def test_carriers_serve_every_reading_call(frame):
    prompts, how = [IDS, IDS[:2], TEXT], {"method": "broadcast", "carrier": TEXT}
    for prompt, reading in zip(prompts, frame.read_many(prompts, track=[5], **how), strict=True):
        assert_allclose(
            np.log(reading.probability(5)[:, 0]),
            frame.score(prompt, 5, **how).log_probability,
            atol=1e-3,
        )
    state = frame.states([TEXT], layers=2)[0]
    moved = frame.read_vectors(state, layer=2, prompt=IDS, mode="replace", top_k=VOCABULARY, **how)
    ends = [
        frame.read(each, layers=2, track=[5], **how).coefficient(5).item() for each in (IDS, TEXT)
    ]
    assert_allclose(moved.promoted.change[moved.promoted.ids == 5], ends[1] - ends[0], atol=1e-3)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda f: f.read(IDS, carrier="some text"), "serves the methods"),
        (lambda f: f.read(IDS, method="broadcast", carrier="abc"), "needs 5 tokens"),
        (lambda f: f.attribute(IDS, method="carrier"), "no attribution"),
        (lambda f: f.steer(IDS, layer=1, method="broadcast"), "no directions"),
        (
            lambda f: lfr.summarise(
                [f.read(IDS, method="carrier", carrier=c) for c in ("ab", "cd")]
            ),
            "differ",
        ),
    ],
)
def test_a_carrier_that_has_no_meaning_is_refused(frame, call, cause):
    with pytest.raises(lfr.InputError, match=cause):
        call(frame)


def test_words_only_changes_the_list_and_no_number(frame):
    every, words = (
        frame.read(IDS, top_k=k, track=["!"], words_only=k == 9) for k in (VOCABULARY, 9)
    )
    for layer in range(DEPTH + 1):
        kept = [token.removeprefix(" ").isalnum() for token in every.tokens[layer, 0]]
        assert words.tokens[layer, 0].tolist() == every.tokens[layer, 0, kept][:9].tolist()
        assert_allclose(words.probs[layer, 0], every.probs[layer, 0, kept][:9], atol=1e-6)
    assert_allclose(words.rank("!"), every.rank("!"))
    changes = frame.read_vectors(np.eye(WIDTH), layer=1, words_only=True)
    assert all(token.strip().isalnum() for token in changes.suppressed.tokens.flat)


def test_words_stand_out_by_their_places_in_any_spelling(frame):

    reading = frame.read(IDS, layers=[1, 2, 3], top_k=2)
    tokens = [[[" cat", "dog"]], [["Dog", " dog"]], [["eel", " dog"]]]
    reading = replace(reading, tokens=np.array(tokens))
    assert reading.standing_out(count=2) == [[("Dog", 2 / 3, (1, 2, 3)), ("cat", 1 / 3, (1,))]]
    assert reading.standing_out(3, count=1) == [[("eel", 1, (3,))]]
    with pytest.raises(lfr.InputError, match="Layer 0 was not read"):
        reading.standing_out([0, 1])


def test_the_command_shows_the_words(lexframe, folder, tmp_path):
    line = f"read 'Mary is' -m {folder} --methods carrier,broadcast --positions all --words-only"
    shown = lexframe(
        line, "--plot", "p.svg", "--html", "p.html", "--save", "r", "--carrier", "a b c"
    ).stdout
    word = lfr.load(tmp_path / "r")["carrier"].standing_out()[-1][0].word
    assert word in shown.partition("Words that stand out over layers 1 to 3, carrier")[2]
    assert all("stand out" in (tmp_path / name).read_text() for name in ("p.svg", "p.html"))
    found = json.loads(lexframe(line, "--json", "--carrier", "a b c").stdout)["readings"]
    assert (found["carrier"]["carrier"], found["broadcast"]["carrier_scale"]) == ("a b c", 0.1)


def write_set(path, *items):
    path.write_text(json.dumps({"items": items}))
    return path


def test_recall_is_counted_from_the_ranks_at_each_items_own_position(frame, tmp_path):
    hops = write_set(
        tmp_path / "lens-eval-hops.json",
        {"prompt": "Mary is of ", "target": "Rome", "intermediates": ["Paris", "unspellable"]},
        {"prompt": "John is (", "target": "x", "intermediates": ["city"]},
    )
    verse = write_set(
        tmp_path / "renamed.json",
        *({"name": "couplet-a", "prompt": f"a\n{c},\nb ", "intermediates": [c]} for c in "xyz"),
    )
    sums = write_set(tmp_path / "sums.json", {"prompt": "2*3", "intermediates": ["multiplication"]})
    study = lfr.studies.concepts(frame, [hops, verse, sums], methods=["logit"], k=90)

    def hits(text, word):
        return (
            frame.read(text, method="logit", layers=[1, 2, 3], track=[word]).rank(word)[:, 0] <= 90
        )

    paris, city = lfr.Word("Paris"), lfr.Word("city")
    expected = {
        "hops": [hits("Mary is of", paris) / 2, hits("John is (", city)],
        "renamed": [hits(f"a\n{c},\n", lfr.Word(c)) for c in "xyz"],
        "sums": [hits("2*3", "*")],
    }
    means = []
    for name, rows in expected.items():
        found = study.details["sets"][name]["logit"]["recall"]
        means.append(np.max(rows, axis=1).mean())
        assert_allclose([*found["by_layer"]["mean"], found["mean"]], [*np.mean(rows, 0), means[-1]])
    assert 0 < np.mean(means) < 1 and study.methods["logit"]["recall"]["mean"] == pytest.approx(
        np.mean(means)
    )
    control = (hits("Mary is of", city).any() + hits("John is (", paris).any() / 2) / 2
    assert study.details["sets"]["hops"]["logit"]["control"]["mean"] == control
    others = [hits(f"a\n{c},\n", lfr.Word(w)).any() for c in "xyz" for w in "xyz" if w != c]
    control = study.details["sets"]["renamed"]["logit"]["control"]["mean"]
    assert 0 < control == pytest.approx(np.mean(others))
    counts = study.details["counts"]
    assert [each["without_a_token"] for each in counts.values()] == [1, 0, 0]
    assert [list(each["read_at"]) for each in counts.values()] == [
        ["target"],
        ["newline"],
        ["last"],
    ]


def test_a_target_continues_its_prompt_as_an_answer_does(frame):
    """Glued on, "x" would turn the one token " Paris" into bytes, and an earlier one be read."""
    items = [
        lfr.Prompt(
            f"{name} of Paris", columns={"target": "x", "intermediates": "city", "set": cell}
        )
        for name, cell in [("Mary", "hops"), ("John", " hops ")]
    ]
    (found,) = concept_sets(frame, items, None).values()
    assert [each.ids for each in found] == [frame.tokenize(each).ids.tolist() for each in items]


def test_the_study_as_a_command(lexframe, folder, tmp_path):
    line = f"eval concepts -m {folder} --methods logit,carrier"
    shown = lexframe(line, "--plot", "p.png", "--csv", "t.csv").stdout
    assert "Recall at 10" in shown and "two steps" in shown
    (tmp_path / "own.csv").write_text(
        'Prompt,Intermediates\nMary is,"[""Paris"", ""x""]"\nJohn,x; y\n'
    )
    found = json.loads(lexframe(line, "--input", "own.csv", "--k", VOCABULARY, "--json").stdout)
    assert found["methods"]["carrier"]["recall"]["mean"] == 1
    (tmp_path / "own.csv").write_text("prompt,words\nMary is,x\n")
    assert "line 2" in lexframe(line, "--input", "own.csv", status=2).stderr
    assert "Leave those" in lexframe(line, "--sequences", 4, status=2).stderr
