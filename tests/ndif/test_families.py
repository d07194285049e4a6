"""Every family in the real sandbox. Run by `make test-ndif-families`."""

import pytest
from numpy.testing import assert_allclose
from tiny_models import FAMILIES, WIDTH, random_ids, random_sequences, save_tiny

import lexframe_remote as lfr
from lexframe_remote.studies.statistics import cosine

IDS = random_ids(30)


@pytest.mark.parametrize("family", FAMILIES)
def test_agrees(family, tmp_path):
    # Some versions of transformers leave Gemma 2's cap on scores out, so the sides would differ.
    changes = {"attn_logit_softcapping": None} if family == "gemma2" else {}
    folder = save_tiny(tmp_path, family, **changes)
    frames = lfr.LexFrame(folder, remote=True, timeout=300), lfr.LexFrame(folder, rank=WIDTH // 8)
    for frame in frames:
        frame.calibrate(random_sequences())
    options = {"order": 2, "positions": "all", "edits": [lfr.Ablate(2, "attention", head=1)]}
    assert_allclose(*(frame.read(IDS, **options).probs for frame in frames), atol=1e-3)
    assert cosine(*(frame.readout(IDS, [5]).vectors for frame in frames)).min() > 0.999
