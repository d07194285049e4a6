"""Train the tuned lens: the head on M x + b, to the least KL from the model's output.

It starts from the ridge regression of the last state on this one, whose loss is far below that
of the identity. A few coordinates of a state are huge and would swamp the others'
gradients, so Adam learns a correction that acts on standardised states.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch

from ..backends.base import Backend, task
from ..engine.programs.lenses import tuned_losses
from ..engine.programs.vectors import read_states
from ..engine.regression import ridge_regression
from ..resolving.edits import sent_edits
from ..support.cache import resumable_arrays
from ..support.records import JsonObject
from .calibration import Maps
from .halves import halves_of

SEQUENCES_PER_STEP = 2
REGRESSION_SEQUENCES = 32
# Adam's rate, times the width. It falls linearly to zero.
LEARNING_RATE = 0.3
SECONDS_BETWEEN_SAVES = 20
LEARNT = ("matrix", "bias")
ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
# The start, the correction and its two moments, the map, and a gradient of each of those two.
MATRICES_A_LAYER = 7


def fit_tuned(backend: Backend, ids: list[list[int]], settings: JsonObject, partial: Path) -> Maps:
    """Adds the "losses" [step, layer] to ``settings``."""
    layers, steps = settings["layers"], settings["steps"]
    so_far = resumable_arrays(partial, "unfinished lens", SECONDS_BETWEEN_SAVES)
    if unfinished := so_far.recall():
        losses, stored = unfinished
        state = {name: torch.tensor(array) for name, array in stored.items()}
    else:
        losses, state = [], _start(backend, ids[:REGRESSION_SEQUENCES], layers)
    device = _optimisers_device(backend, len(layers))
    state = {name: tensor.to(device) for name, tensor in state.items()}
    names = [f"{layer}.{name}" for layer in layers for name in LEARNT]
    optimiser = torch.optim.Adam([state[name] for name in names], betas=(0.9, 0.99))
    if losses:
        kept = [
            {kind: state[f"{name}.{kind}"] for kind in ADAM_MOMENTS} | {"step": len(losses)}
            for name in names
        ]
        optimiser.load_state_dict(optimiser.state_dict() | {"state": dict(enumerate(kept))})

    with backend.reporter.bar("Fitting the tuned lens", steps, len(losses)) as reach:
        for step in range(len(losses), steps):
            batch = [ids[index] for index in _batch_of(step, len(ids), settings["seed"])]
            maps = {k: _map_of(state, k) for k in layers}
            gradients = {
                k: {name: torch.zeros_like(maps[k][name]) for name in LEARNT} for k in layers
            }
            work = task(tuned_losses, sequences=batch, maps=maps, gradients=gradients)
            (by_layer,) = backend.run([work.sized(sum(map(len, batch)))])["results"]
            for layer, value in gradients.items():  # Adam ignores constant factors
                centred = value["matrix"].addr(value["bias"], -state[f"{layer}.mean"])
                state[f"{layer}.matrix"].grad = centred / state[f"{layer}.spread"]
                state[f"{layer}.bias"].grad = value["bias"]
            optimiser.param_groups[0]["lr"] = LEARNING_RATE / backend.width * (1 - step / steps)
            optimiser.step()
            losses.append([float(by_layer[layer]) for layer in layers])
            if so_far.is_due():
                for index, adam in optimiser.state_dict()["state"].items():
                    state |= {f"{names[index]}.{kind}": adam[kind] for kind in ADAM_MOMENTS}
                so_far.save((losses, _as_arrays(state)))
            reach(step + 1)
    settings["losses"] = losses
    return {k: _as_arrays(_map_of(state, k)) for k in layers}


def _optimisers_device(backend: Backend, layers: int) -> torch.device:
    """The model's, if the matrices fit in half of the budget, and else the CPU."""
    size = MATRICES_A_LAYER * layers * 4 * backend.width**2
    return torch.device(backend.model.device if 2 * size <= backend.memory_budget else "cpu")


def _as_arrays(tensors: dict[str, torch.Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def _map_of(state: dict[str, torch.Tensor], layer: int) -> dict[str, torch.Tensor]:
    size, mean = state["output size"], state[f"{layer}.mean"]
    matrix = state[f"{layer}.start"] + size * state[f"{layer}.matrix"] / state[f"{layer}.spread"]
    shift = size * len(mean) ** 0.5 * state[f"{layer}.bias"]
    return {"matrix": matrix, "bias": state["output mean"] + shift - matrix @ mean}


def _start(backend: Backend, ids: list[list[int]], layers: list[int]) -> dict[str, torch.Tensor]:
    """Position 0 is left out: it is often a hundred times larger than the rest."""
    tasks = [
        task(
            read_states,
            sequences=[each],
            positions=[list(range(1, len(each)))],
            layers=[*layers, backend.depth],
            edits=sent_edits(),
        ).sized(len(each))
        for each in ids
    ]
    states = torch.cat([answer["states"] for answer in backend.run(tasks)["results"]], 1).float()
    last, sides = states[-1], torch.tensor(halves_of([each[1:] for each in ids]).flat())
    state = {"output mean": last.mean(0), "output size": last.std(0).median()}
    for layer, x in zip(layers, states, strict=False):
        spread = x.std(0).clamp_min(x.std(0).mean() / 10 + 1e-9)
        start = ridge_regression(x / spread, last, sides).contiguous() / spread
        parts = {"start": start, "mean": x.mean(0), "spread": spread}
        parts |= {"matrix": torch.zeros_like(start), "bias": torch.zeros_like(spread)}
        state |= {f"{layer}.{name}": tensor for name, tensor in parts.items()}
    return state


def _batch_of(step: int, count: int, seed: int) -> list[int]:
    """A function of the step alone, so that a resumed fit sees what an unbroken one would."""
    drawn = [divmod(step * SEQUENCES_PER_STEP + i, count) for i in range(SEQUENCES_PER_STEP)]
    return [int(np.random.default_rng([seed, epoch]).permutation(count)[i]) for epoch, i in drawn]
