"""Every call takes every edit, on both routes, and equals plain hooks."""

from contextlib import nullcontext

import pytest
from conftest import calibrated
from every_call import CALLS, EDITS, IDS
from live_hooks import Edited
from pretend_sandbox import sandboxed

pytestmark = pytest.mark.filterwarnings("ignore::lexframe_remote.LexFrameWarning")


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize("which", ["llama-auto", "llama-general", "olmo3-general", "olmo3-sandbox"])
def test_every_call_under_an_edit(which, name):
    family, how = which.split("-")
    frame, model = calibrated(family, "general") if how == "general" else calibrated(family)
    edited = Edited(model, IDS, [EDITS[name]])
    assert (edited.states - Edited(model, IDS, []).states)[-1, -1].abs().max() > 1e-2
    with sandboxed() if how == "sandbox" else nullcontext():
        for call in CALLS:
            call(frame, edited)
