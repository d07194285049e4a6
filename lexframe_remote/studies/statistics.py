"""The studies' statistics, on plain arrays. NaN is an undefined cell, and is left out of means."""

from __future__ import annotations

import numpy as np
from scipy import optimize, stats

CALIBRATION_BINS = 15
EXIT_AGREEMENT = 0.95
THRESHOLDS_TRIED = 400
RATES = (-0.5, 0.9)


def calibration_gaps(confidence: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """[..., state] -> the sum of correct minus confidence in each bin, [..., bin]."""
    bins = np.clip(np.ceil(confidence * CALIBRATION_BINS) - 1, 0, CALIBRATION_BINS - 1)
    gap = correct - confidence
    return np.stack([(gap * (bins == each)).sum(-1) for each in range(CALIBRATION_BINS)], axis=-1)


def calibration_error(gaps: np.ndarray, states: float) -> np.ndarray:
    """The expected calibration error, from gaps summed over all ``states``."""
    return np.abs(gaps).sum(-1) / states


def settled_share(agrees: np.ndarray) -> np.ndarray:
    """[layer, state] -> the unbroken run of agreeing layers back from the last, as a share."""
    return np.cumprod(agrees[::-1], axis=0).mean(0)


def early_exits(
    confidence: np.ndarray, agrees: np.ndarray, layers: np.ndarray, depth: int, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each state, the share of the depth skipped and whether the answer is the model's."""
    confident = np.vstack([confidence >= threshold, np.ones(confidence.shape[1], bool)])
    first = confident.argmax(0)
    agrees = np.vstack([agrees, np.ones(agrees.shape[1])])  # no exit is the model itself
    return 1 - np.append(layers, depth)[first] / depth, agrees[first, np.arange(len(first))]


def exit_threshold(
    confidence: np.ndarray, agrees: np.ndarray, layers: np.ndarray, depth: int
) -> float:
    """The lowest threshold tried at which exits keep the agreement asked for."""
    seen = np.quantile(confidence, np.linspace(0, 1, THRESHOLDS_TRIED), method="lower")
    for threshold in [0, *seen]:
        if early_exits(confidence, agrees, layers, depth, threshold)[1].mean() >= EXIT_AGREEMENT:
            return float(threshold)
    return np.inf


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def cosine(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return (unit(one.astype(float)) * unit(other.astype(float))).sum(-1).clip(-1, 1)


def pearson(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    return stats.pearsonr(one.astype(float), other.astype(float), axis=-1).statistic


def spearman(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    return pearson(stats.rankdata(one, axis=-1), stats.rankdata(other, axis=-1))


def coherence(cosines: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """The mean of [..., m, m] over pairs of different states. A state drawn twice is no pair."""
    counts = np.bincount(drawn, minlength=cosines.shape[-1])
    pairs = np.outer(counts, counts) * (1 - np.eye(len(counts)))
    return np.tensordot(cosines, pairs, 2) / pairs.sum()


def coherence_bound(kappa: np.ndarray, states: int) -> np.ndarray:
    """No fixed direction has a higher mean cosine with that many readouts."""
    return np.sqrt(np.clip(1 / states + (1 - 1 / states) * kappa, 0, 1))


def fit_exponential(steps: np.ndarray, angles: np.ndarray, saturates: bool) -> np.ndarray:
    """A, r and R^2 of ``A (1 - (1 - r)^steps)``, or of ``A (1 - r)^steps``."""

    def best_for(rate: float) -> tuple[float, float]:
        shape = 1 - (1 - rate) ** steps if saturates else (1 - rate) ** steps
        height = shape @ angles / (shape @ shape)
        return height, np.square(angles - height * shape).mean()

    if len(steps) < 3 or not np.isfinite(angles).all():
        return np.full(3, np.nan)
    search = {"bounds": RATES, "options": {"xatol": 1e-7}}
    rate = optimize.minimize_scalar(lambda each: best_for(each)[1], **search).x
    height, residual = best_for(rate)
    return np.array([height, rate, 1 - residual / angles.var()])


def principal_directions(states: np.ndarray, count: int) -> np.ndarray:
    """[state, d] -> the first ``count``, as rows."""
    return np.linalg.svd(states - states.mean(0), full_matrices=False)[2][:count]


def share_in(directions: np.ndarray, vector: np.ndarray) -> float:
    """Of the vector's squared norm, in orthonormal directions."""
    return float(np.square(directions @ unit(vector)).sum())
