"""A user's function gives what the declared edit does, or is refused where it could not act."""

import numpy as np
import pytest
import torch
from conftest import calibrated
from every_call import IDS, SOURCE, TARGET, VECTORS, close

import lexframe_remote as lfr

pytestmark = pytest.mark.filterwarnings("ignore::lexframe_remote.LexFrameWarning")


def without_an_mlp(model):
    model.model.layers[2].mlp.output[:, [3, -1]] = 0


def without_a_head(model):
    model.model.layers[1].self_attn.o_proj.input[:, :, 8:16] = 0


def without_attention(model):
    model.model.layers[2].self_attn.output[0][:, -1] = 0


def with_a_vector(model):
    model.model.layers[1].output[:, -2] += torch.tensor(VECTORS[0]).float()


def without_a_logit(model):
    model.lm_head.output[..., 5] = 0


DECLARED = {
    without_an_mlp: lfr.Ablate("2.mlp", position=[3, -1]),
    without_a_head: lfr.Ablate("1.1", position="all", propagate=True),
    without_attention: lfr.Ablate("2.attention", propagate=True),
    with_a_vector: lfr.Add(2, VECTORS[0], position=-2),
}
FROM_SOURCE = {"source": SOURCE, "target": TARGET}
TAKEN = {
    "read": lambda f, e: f.read(IDS, positions="all", edits=e).kl,
    "lens": lambda f, e: f.read(IDS, method="logit", through_edits=True, edits=e).kl,
    "attention": lambda f, e: f.attention(IDS, edits=e).weights,
    "states patched": lambda f, e: f.patch(IDS, **FROM_SOURCE, edits=e).effects,
    "writes patched": lambda f, e: (
        f.patch(IDS, **FROM_SOURCE, part="attention", layers=[1, 4], edits=e).effects
    ),
    "many patched": lambda f, e: [
        each.effects for each in f.patch_many([IDS, IDS[::-1]], **FROM_SOURCE, layers=1, edits=e)
    ],
    "direct": lambda f, e: f.attribute(IDS, target=TARGET, method="direct", edits=e).effects,
    "total": lambda f, e: f.attribute(IDS, target=TARGET, order="inf", edits=e).effects,
    "earlier": lambda f, e: f.attribute(IDS, target=5, order="inf", position=-2, edits=e).effects,
    "hooked": lambda f, e: f.attribute(IDS, target=5, order="inf", propagate=True, edits=e).effects,
    "by a lens": lambda f, e: f.attribute(IDS, target=TARGET, method="logit", edits=e).effects,
    "readout": lambda f, e: f.readout(IDS, [5], method="logit", edits=e).vectors,
    "vectors": lambda f, e: (
        f.read_vectors(VECTORS, layer=3, prompt=IDS, method="logit", edits=e).promoted.change
    ),
}
REFUSED = {
    "through edits": lambda f, e: f.read(IDS, through_edits=True, edits=e),
    "an order": lambda f, e: f.attribute(IDS, order=1, edits=e),
    "linear": lambda f, e: f.attribute(IDS, order="inf", linear=True, edits=e),
    "ledger": lambda f, e: f.ledger(IDS, edits=e),
    "steer": lambda f, e: f.steer(IDS, layer=1, edits=e),
    "paths": lambda f, e: f.paths(IDS, **FROM_SOURCE, to="3.mlp", edits=e),
    "readout": lambda f, e: f.readout(IDS, [5], edits=e),
    "basis": lambda f, e: f.basis(IDS, [5], edits=e),
    "vectors": lambda f, e: f.read_vectors(VECTORS, layer=1, prompt=IDS, edits=e),
}


@pytest.mark.parametrize("route", ["auto", "general"])
@pytest.mark.parametrize("function", DECLARED, ids=lambda function: function.__name__)
@pytest.mark.parametrize("call", TAKEN)
def test_a_function_equals_its_declared_edit(call, function, route):
    frame = calibrated("llama", route)[0]
    close(*(np.array(TAKEN[call](frame, [edit])) for edit in (function, DECLARED[function])))


@pytest.mark.parametrize("call", REFUSED)
def test_a_function_is_refused_where_it_would_have_to_act_on_streams(call, frame):
    with pytest.raises(lfr.InputError, match=r"streams that it cannot see\. Write it with"):
        REFUSED[call](frame, [without_an_mlp])


@pytest.mark.parametrize("call", ["direct", "total", "states patched"])
def test_a_function_of_the_logits_is_not_left_out_in_silence(call, frame):
    with pytest.raises(lfr.LexFrameError, match="changes the final norm or the logits"):
        TAKEN[call](frame, [without_a_logit])


def test_heads_are_not_given_shares_of_a_write_that_a_function_replaced(frame):
    with pytest.raises(lfr.LexFrameError, match="after its heads"):
        frame.attribute(IDS, method="direct", heads=True, edits=[without_attention])
