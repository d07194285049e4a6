"""Sort every causal type of transformers into right, refused and wrong. Run by `make zoo`.

Right means equal to hooks on transformers' own pass: the calibration, orders 0 to 2, native,
attribution where the model has writes, cached generation, prompts that share their start,
activations and logits.
"""

import os

os.environ["NDIF_HOST"] = "http://127.0.0.1:9"

import collections
import copy
import multiprocessing
import sys
import warnings
from contextlib import suppress

import numpy as np
import reference
import torch
import transformers
from any_model import tiny_any
from numpy.testing import assert_allclose
from tiny_models import VOCABULARY, random_ids, random_sequences, tiny_tokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import lexframe_remote as lfr

IDS = random_ids(9)


def assert_right(frame, model):
    sequences = random_sequences(8, 12)
    calibration = frame.calibrate(sequences, cache=False)
    last = max(k for k in range(1, frame.depth + 1) if reference.attention(model, k) is not None)
    y = reference.seen(model, IDS, reference.attention(model, last))[0][0].numpy()
    matrix, bias = reference.typical_attention(model, sequences, last)
    expected, fitted = y @ matrix.T + bias, calibration.maps[last]
    assert_allclose(
        y @ fitted["matrix"].T + fitted["bias"], expected, atol=2e-3 * np.abs(expected).max()
    )

    states, logits = reference.run(model, IDS)
    options = {"layers": [0, 1], "top_k": VOCABULARY, "methods": "order0,order1,order2,native"}
    every, one = (frame.compare(IDS, positions=at, **options) for at in ("all", -1))
    for method, order in zip(every, (0, 1, 2, "inf"), strict=True):
        finals = [
            reference.transport(model, states[:, 0], k, order, calibration, ids=IDS) for k in (0, 1)
        ]
        expected = torch.cat([reference.output_from(model, IDS, x[None]) for x in finals]).softmax(
            -1
        )
        assert_allclose(reference.whole_distribution(every[method]), expected, atol=1e-4)
        assert_allclose(reference.whole_distribution(one[method]), expected[:, -1:], atol=1e-4)
    assert_allclose(expected[0], logits[0].softmax(-1), atol=1e-4)

    new = frame.generate(IDS, max_new_tokens=4, temperature=1, seed=0).ids.tolist()
    random = torch.Generator().manual_seed(0)
    for probs in reference.run(model, IDS + new)[1][0, len(IDS) - 1 : -1].softmax(-1):
        assert new.pop(0) == torch.multinomial(probs, 1, generator=random)

    alike = [[*IDS * 2, token] for token in (5, 6, 7)]
    last = frame.read_many(alike, method="native", layers=1, top_k=VOCABULARY)[-1]
    expected = reference.run(model, alike[-1])[1][:, -1:].softmax(-1)
    assert_allclose(reference.whole_distribution(last), expected, atol=1e-4)

    assert_allclose(frame.activations([IDS], "0.state")["0.state"], states[1, :, -1], atol=1e-4)
    assert_allclose(frame.logits([IDS]), logits[:, -1], atol=1e-3)
    assert frame.diff(frame, IDS, method="logit").patched_kl.max() < 1e-5

    with suppress(lfr.InputError):  # some models have no writes, and say so
        direct = frame.attribute(IDS, method="direct")
        total = direct.embedding + direct.effects[:, 0].sum() + direct.bias
        assert_allclose(total, direct.base, rtol=1e-3, atol=1e-3)


def verdict(kind):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    try:
        model = tiny_any(kind)
        assert model(input_ids=torch.tensor([IDS]), use_cache=False).logits.isfinite().all()
    except Exception as error:
        return kind, "not built", repr(error)
    try:
        frame = lfr.LexFrame(copy.deepcopy(model), tokenizer=tiny_tokenizer(), progress=False)
        frame.read(IDS, method="logit")
    except lfr.LexFrameError as error:
        return kind, "refused", str(error).removeprefix("LexFrame cannot read this model: ")
    except Exception as error:
        return kind, "wrong", repr(error)
    try:
        assert_right(frame, model)
    except Exception as error:
        return kind, "wrong", repr(error)
    return kind, "right", ", ".join(f"no {name}" for name in frame._backend.checked["lacks"])


if __name__ == "__main__":
    counts = collections.Counter()
    with multiprocessing.Pool(maxtasksperchild=20) as pool:
        for kind, result, detail in pool.imap(
            verdict, sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        ):
            counts[result] += 1
            print(f"{kind:28} {result:10} {' '.join(detail.split())[:150]}", flush=True)
    print(f"transformers {transformers.__version__}:", dict(counts))
    sys.exit(bool(counts["wrong"]))
