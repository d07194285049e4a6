"""Right numbers need true words: captions, notices and help."""

import io
import re

import numpy as np
import pytest
import reference
import torch
from conftest import calibrated
from hooked_edits import hooks_for
from test_summaries import texts_in
from tiny_models import WIDTH, random_ids, tiny_model, tiny_tokenizer

import lexframe_remote as lfr
from lexframe_remote_cli.commands import read as read_command

IDS, SOURCE = random_ids(6), random_ids(6, seed=1)


def test_captions_say_where_the_target_is_read_and_what_responds(frame):
    attribution = frame.attribute(IDS, source=SOURCE, position=2)
    patching = frame.patch(IDS, source=SOURCE, positions=2)
    assert "prediction made at position 2" in attribution._repr_html_()
    assert "own layer does not" in attribution.caption and "block's MLP too" in patching.caption
    assert "read at the last position" in patching.caption
    assert "opposite" not in attribution.caption + patching.caption


def test_captions_say_which_logits(frame):
    capped = calibrated("gemma2")[0]
    assert "centred" in frame.attribute(IDS).caption and "cap" not in frame.attribute(IDS).caption
    assert "before the model's soft cap of 4" in capped.patch(IDS, source=SOURCE).caption


@pytest.mark.parametrize("propagate, words", [(False, "unseen by its MLP"), (True, "as by a hook")])
def test_every_table_and_plot_says_which_ablation(frame, propagate, words):
    edits = [lfr.Ablate(2, "attention", propagate=propagate)]
    reading, score = frame.read(IDS, edits=edits, track=[5]), frame.score(IDS, 5, edits=edits)
    for result in (reading, score, lfr.summarise([reading]), lfr.summarise([score])):
        assert words in result._repr_html_() and words in texts_in(result.plot())
    assert words in frame.generate(IDS, edits=edits, max_new_tokens=1)._repr_html_()


def test_a_ledger_is_of_where_attention_read(frame):
    shown = frame.ledger(IDS)._repr_html_()
    assert "Where attention read" in shown and "not each token&#39;s importance" in shown


def test_steering_says_what_became_of_the_old_top_token(frame, model):
    found = frame.steer(IDS, layer=2)
    before, after = (
        reference.run(model, IDS, hooks_for(model, IDS, edits))[1][0, -1]
        for edits in ([], [found.edit])
    )
    others = torch.arange(len(before)) != found.target.ids[0]
    old, new = before[others].log_softmax(-1), after[others].log_softmax(-1)
    assert found.kl == pytest.approx(float((old.exp() * (old - new)).sum()), abs=1e-5)
    assert found.old_top_probability == pytest.approx(
        float(after.softmax(-1)[before.argmax()]), abs=1e-6
    )
    assert "on purpose" in found._repr_html_() and f"{found.kl:.3f}" in found._repr_html_()


def test_a_state_in_another_text_shows_no_probability_and_no_kl(frame, tmp_path):
    one, every = (
        frame.read(IDS, method="broadcast", track=[5], positions=at) for at in (-1, "all")
    )
    for shown in (one, every, lfr.summarise([one])):
        cells = re.findall(r"<t[dh][^>]*>([^<]*)", shown._repr_html_())
        assert cells and not [
            cell for cell in cells if re.search(r"\b0\.\d\d|KL|probab|[▁-█]", cell)
        ]
    assert "probability" not in texts_in(one.plot())
    every.save_html(tmp_path / "page.html")
    assert '"kl":null' in (tmp_path / "page.html").read_text()


def test_an_edit_at_one_token_of_a_generation_gets_a_notice(folder, capsys):
    for position, is_said in ((-1, True), ("generated", False)):
        lfr.LexFrame(folder).generate("ab", edits=[lfr.Add(1, np.ones(WIDTH), position=position)])
        assert ('position="generated"' in capsys.readouterr().err) == is_said


def test_a_chat_model_without_its_template_gets_a_notice(lexframe, folder):
    for line in ("read ab --method logit", "generate ab --max-new-tokens 1"):
        assert "--chat" in lexframe(line, "-m", folder).stderr
        assert "--chat" not in lexframe(line, "-m", folder, "--chat").stderr


def test_the_interactive_prompt_points_to_what_can_be_done(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(":help\nab --track c\nls --all\n"))
    assert list(read_command._typed(lambda text: text)) == ["ls --all"]
    assert capsys.readouterr().err.count("lexframe read --help") == 2


def test_a_grid_that_goes_to_a_page_is_not_printed_too(lexframe, folder):
    shown = lexframe("read abcdefgh --positions all --html p.html -m", folder).stdout
    assert len(shown.splitlines()) < 5 and "p.html" in shown


def test_help_has_sections_and_lists_nothing_that_is_refused(lexframe):
    shown = lexframe("read --help").stdout
    assert "--source-column" not in shown and "--source-column" in lexframe("patch --help").stdout
    assert shown.index("What to read:") < shown.index("--track") < shown.index("The model:")


@pytest.mark.parametrize(
    "call, name",
    [
        (lambda f: f.score_many([IDS], answer=5, positions=0), "positions"),
        (lambda f: f.compare_many([IDS], kind="read"), "kind"),
        (lambda f: f.read_many([IDS], topk=3), "topk"),
        (lambda f: f.read_many([IDS], methods=["logit"]), "methods"),
        (lambda f: f.stream("ledger", [IDS], layers=1), "layers"),
        (lambda f: f.attribute(IDS, head=True), "head"),
    ],
)
def test_an_unknown_option_is_refused_by_its_name(frame, call, name):
    with pytest.raises(lfr.InputError, match=f"no option '{name}'"):
        call(frame)


@pytest.mark.filterwarnings("error")
def test_a_mean_that_the_first_token_outweighs_gets_a_notice():
    model = tiny_model("gpt2").requires_grad_(False)
    model.transformer.wpe.weight[0, 0] = 300
    frame = lfr.LexFrame(model, tokenizer=tiny_tokenizer())
    frame.states([IDS], position="1:", pool="mean")
    with pytest.warns(lfr.LexFrameWarning, match='position="1:"'):
        frame.states([IDS], position="all", pool="mean")
