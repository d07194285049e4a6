"""What a contributor can rely on: types that check, recipes that are whole, and contexts."""

import inspect
import re
import subprocess
import sys
import threading
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from conftest import calibrated
from every_call import CALLS, IDS
from live_hooks import Edited
from numpy.testing import assert_allclose
from reference import on_output, writer

import lexframe_remote as lfr
from lexframe_remote import methods
from lexframe_remote.backends.base import task
from lexframe_remote.edits.base import Declared
from lexframe_remote.engine.edits.steps import Step
from lexframe_remote.engine.programs.vectors import read_states
from lexframe_remote.engine.transport import methods as carried
from lexframe_remote.operations.calls import many, one
from lexframe_remote.operations.operation import Checked, Operation
from lexframe_remote.operations.plan import Plan, numbers
from lexframe_remote.resolving.edits import sent_edits
from lexframe_remote.resolving.prompts import resolve
from lexframe_remote.results.base import Measure, Measured
from lexframe_remote.support.records import storable
from lexframe_remote.views.registry import sheets_of

TYPED = """
import lexframe_remote as lfr
from lexframe_remote.backends.base import Backend, task
from lexframe_remote.engine.programs.ledger import ledger
from lexframe_remote.engine.edits.steps import SetValue, step_at
from lexframe_remote.resolving.edits import sent_edits

def use(backend: Backend, frame: lfr.LexFrame) -> None:
    reply = backend.run([task(ledger, sequences=[[1]], sets=[[]], heads=False, edits=sent_edits())])
    reply["results"][0]["sinks"]
    SetValue(step_at(1, "mlp", [0]), propagate=True)
    frame.read_many(["a"], top_k=3)[0].probs
"""
WORDS = ["sequences", "results", "sinks", '"mlp"', "propagate", "top_k", "probs"]


def test_mypy_catches_each_misspelling(tmp_path):
    (tmp_path / "right.py").write_text(TYPED)
    for index, word in enumerate(WORDS):
        wrong = TYPED.replace(word, f"{word[:2]}x{word[2:]}")
        (tmp_path / f"wrong{index}.py").write_text(wrong)
    command = [sys.executable, "-m", "mypy", *map(str, tmp_path.iterdir())]
    root = Path(__file__).parent.parent
    found = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    failed = set(re.findall(r"(\w+)\.py:\d+: error", found.stdout))
    assert failed == {f"wrong{index}" for index in range(len(WORDS))}, found.stdout


def test_help_shows_the_options_of_a_call_on_many_prompts():
    shown = inspect.signature(lfr.LexFrame.patch_many).parameters
    assert list(shown)[:4] == ["self", "prompts", "source", "target"]
    assert shown["part"].default == "state" and "in batches" in lfr.LexFrame.patch_many.__doc__


@storable
@dataclass(frozen=True, eq=False)
class Sizes(Measured):
    info: lfr.Info
    prompt: object
    layers: np.ndarray
    norms: np.ndarray

    MEASURES: ClassVar = {"norms": Measure(("layer",), "norm")}


@dataclass(frozen=True, kw_only=True)
class SizeOptions:
    """The norm of each state."""

    position: int = -1


class MeasureSizes(Operation):
    kind = "sizes"

    def check(self, given):
        return Checked(resolve(given, self.backend, positions=self.options.position), [], 0)

    def plan(self, entries):
        prompts, layers = [each.resolved for each in entries], list(range(self.backend.depth + 1))
        where = {"sequences": [p.ids for p in prompts], "positions": [p.positions for p in prompts]}
        work = task(read_states, **where, layers=layers, edits=sent_edits())
        return Plan([work], {"prompts": [each.prompt for each in prompts], "layers": layers})

    @staticmethod
    def assemble(outcome):
        norms = numbers(outcome.answers[0]["states"].norm(dim=-1)).T
        pairs = zip(outcome.facts["prompts"], norms, strict=True)
        return [Sizes(outcome.info(), text, outcome.facts["layers"], each) for text, each in pairs]


class ToyFrame(lfr.LexFrame):
    sizes = one(SizeOptions, MeasureSizes)
    sizes_many = many(SizeOptions, MeasureSizes)


def test_a_new_operation_gets_streams_rows_and_summaries(frame, tmp_path):
    frame.__class__ = ToyFrame
    true = np.linalg.norm(frame.states(["ab", "cde"]), axis=-1)
    with pytest.warns(lfr.LexFrameWarning, match="Skipped Prompt 2"):
        found = list(frame.stream("sizes", ["ab", "", "cde"], skip_bad=True))
    assert_allclose([each.norms for each in found], true, rtol=1e-5)
    assert_allclose(frame.sizes("ab").to_pandas()["norms"], true[0], rtol=1e-5)
    summary = lfr.summarise(found)
    assert_allclose(summary.to_pandas()["mean"], true.mean(0), rtol=1e-5)
    assert ["layer", "norm"] in [sheet.header for sheet in sheets_of(summary, 80)]
    assert summary.plot().axes[0].get_ylabel() == "mean norm"
    with pytest.raises(lfr.InputError, match="sizes_many has no option 'postion'"):
        frame.sizes_many(["ab"], postion=0)


def test_a_new_method_is_a_class_and_a_row(frame, monkeypatch):
    class Opposite(carried.Method):
        def mapped(self, layer, x):
            return -x

    monkeypatch.setattr(carried, "Opposite", Opposite, raising=False)
    monkeypatch.setitem(
        methods.METHODS, "opposite", methods.MethodRow("opposite", "methods:Opposite")
    )
    found = frame.compare("abc", methods=["logit", "opposite"], track=["a"])
    assert_allclose(found["opposite"].coefficient("a"), -found["logit"].coefficient("a"), atol=1e-5)


class Multiply(Step):
    kind = "multiply"

    def __init__(self, at, factor):
        Step.__init__(self, at)
        self.factor = factor

    def changed(self, values, positions):
        return self.factor * values


@storable
@dataclass(frozen=True)
class Scale(Declared):
    layer: int
    factor: float
    position: object = -1

    def steps(self, extent):
        span = extent.span(self.position)
        layers = extent.layers(self.layer, are_writes=True)
        return [Multiply(span.at(layer, "mlp"), self.factor) for layer in layers]


class ScaledByHooks(Edited):
    def _value(self, edit):
        return None

    def state(self, layer, x):
        return x

    def hooks(self, layer, has_heads=True):
        (edit,) = self.edits
        if layer != edit.layer:
            return []
        factors = torch.where(self._here(edit), edit.factor, 1.0)
        return [on_output(writer(self.model, layer, "mlp"), lambda _, write: factors * write)]


@pytest.mark.filterwarnings("ignore::lexframe_remote.LexFrameWarning")
@pytest.mark.parametrize("route", ["auto", "general"])
def test_a_new_edit_is_a_class_on_each_side_and_every_call_takes_it(route):
    frame, model = calibrated("llama", route)
    edited = ScaledByHooks(model, IDS, [Scale(3, -2.0, [3, -1])])
    for call in CALLS:
        call(frame, edited)


def test_a_new_edit_is_described_stored_and_told_from_others(frame, tmp_path):
    def read(prompt, *settings):
        return frame.read(prompt, method="logit", edits=[Scale(3, *settings)])

    assert "Scale(layer=3, factor=2.0, position=-1): block 2" in str(read("abc", 2.0))
    assert lfr.summarise([read("abc", 2.0), read("abcd", 2.0, 1)]).count == 2
    with pytest.raises(lfr.InputError, match="edits"):
        lfr.summarise([read("abc", 2.0), read("abc", 3.0)])
    assert Scale(3, 2.0).identity() == Scale(3, 2.0).identity() != Scale(3, 2.5).identity()
    frame.generate("abc", edits=[Scale(3, 9.0)], max_new_tokens=2).save(tmp_path / "reply")
    reply = lfr.load(tmp_path / "reply")
    once, twice = (frame.read(reply, method="logit", edits=e) for e in ([], [Scale(3, 9.0, 2)]))
    assert len(twice.info.edits) == 1 and (once.probs == twice.probs).all()


def test_a_context_hears_its_own_thread_alone(frame):
    heard = {}

    def read(prompt):
        notices = []
        with lfr.Context(on_notice=notices.append) as context:
            frame.read(prompt)
        heard[prompt] = notices, context

    threads = [threading.Thread(target=read, args=(prompt,)) for prompt in ("ab ", "ab")]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    ((notice,), context) = heard["ab "]
    assert notice.kind == "warning" and "ends in a space" in notice.text
    assert context.notices == [notice] and heard["ab"][0] == []
    assert context.progress == ("Reading", 1)


def test_a_call_is_stopped_between_layers_and_the_frame_still_works(frame):
    whole, shares = frame.read("abc"), []

    def stop_at_first_report(progress):
        shares.append(progress.share)
        context.stop()

    with lfr.Context(on_progress=stop_at_first_report) as context, pytest.raises(lfr.Stopped):
        frame.read("abc")
    assert len(shares) == 1 and shares[0] < 0.5
    assert_allclose(frame.read("abc").probs, whole.probs)
