"""Every call under every kind of edit, on the real server, against plain hooks on this machine."""

import functools
import os

import pytest
from every_call import CALLS, EDITS, IDS, close
from live_hooks import Edited
from test_functions import DECLARED, TAKEN, with_a_vector, without_an_mlp
from tiny_models import WIDTH, random_sequences, tiny_model

import lexframe_remote as lfr

pytestmark = pytest.mark.filterwarnings("ignore::lexframe_remote.LexFrameWarning")
# Each request starts a sandbox, which takes seconds, so a few forms of edit act together.
TOGETHER = [
    ["an MLP", "a head, as a hook", "sources", "noise", "add"],
    ["a layer's mean", "a head", "neurons", "swap"],
    ["a head's sources", "sources, unseen", "remove"],
    ["a patched state", "a patched head", "keep"],
    ["a mask", "a head's mask"],
    ["attention"],
]


@functools.cache
def hosted(folder, route):
    assert os.environ["NDIF_API_KEY"] == os.environ["NDIF_CPU_USER_KEY"]
    frame = lfr.LexFrame(folder, remote=True, route=route, rank=WIDTH, timeout=300)
    frame.calibrate(random_sequences())
    return frame


def test_no_form_is_left_out():
    assert sorted(name for names in TOGETHER for name in names) == sorted(EDITS)


@pytest.mark.parametrize("names", TOGETHER, ids=lambda names: names[0])
@pytest.mark.parametrize("route", ["auto", "general"])
def test_every_call(folder, route, names):
    model = tiny_model("olmo3").requires_grad_(False)
    edited = Edited(model, IDS, [EDITS[name] for name in names])
    for call in CALLS:
        call(hosted(folder, route), edited)


@pytest.mark.parametrize("call", ["writes patched", "direct", "earlier"])
@pytest.mark.parametrize("route", ["auto", "general"])
def test_functions(folder, route, call):
    functions = [with_a_vector, without_an_mlp]
    declared = [DECLARED[function] for function in functions]
    close(*(TAKEN[call](hosted(folder, route), edits) for edits in (functions, declared)))


def test_weights_under_a_function_are_refused_by_a_server_that_keeps_its_own_kernel(folder):
    with pytest.raises(lfr.LexFrameError, match="must come from the model itself"):
        TAKEN["attention"](hosted(folder, "auto"), [without_an_mlp])
