"""The ridge probe: a fixed direction for each token, regressed from states to coefficients."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from ..engine.regression import ridge_regression
from ..fitting.halves import halves_of
from ..frame import LexFrame
from ..resolving.corpus import SEQUENCE_LENGTH, Texts, require_sequences
from ..support.selection import Indices, resolve_layers
from ..text.tokens import Token


def probe(
    frame: LexFrame, tokens: Sequence[Token], text: Texts, *, layers: Indices | None = None
) -> np.ndarray:
    """Linear probes [layer, token, d], from a state to each token's coefficient at the output.

    The ridge is cross-validated as a calibration's is. Position 0 is left out, since its states are
    often far larger than all others.
    """
    chosen = resolve_layers(layers, frame.depth)
    sequences = [ids for ids in frame.sequences(text) if len(ids) > 1]
    require_sequences(sequences, 2, "A probe", SEQUENCE_LENGTH)
    outputs = frame.read_many(
        sequences, method="logit", layers=-1, positions="1:", top_k=1, track=tokens
    )
    targets = [
        np.stack([output.coefficient(token)[0] for token in tokens], axis=1) for output in outputs
    ]
    states = [frame.states_by_position(ids, layers=chosen)[1:] for ids in sequences]
    sides = torch.tensor(halves_of([ids[1:] for ids in sequences]).flat())
    by_layer, wanted = torch.tensor(np.concatenate(states)), torch.tensor(np.concatenate(targets))
    return np.stack([ridge_regression(x, wanted, sides).numpy() for x in by_layer.unbind(1)])
