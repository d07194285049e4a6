"""Make the edits that a client sent ready to act: each patch and each mean gets its value."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..edits.layer import Edits
from ..edits.steps import Step
from ..network import Network
from ..rows import Rows, spans
from ..writes import at_place, record_for
from .running import run_pass

if TYPE_CHECKING:
    from ..protocols import Work
    from ..types import Place, SentEdits, SentStep, ValueSource


TOKENS_IN_A_PASS = 1024


def load_edits(network: Network, sent: SentEdits) -> Work[Edits]:
    """Runs the source prompts, once for all steps that take from the same ones."""
    steps: list[Step] = [kind(**fields) for kind, fields in sent["steps"]]
    values: dict[str, torch.Tensor] = {}
    missing: dict[str, dict[str, tuple[Place, ValueSource]]] = {}  # by the prompts, then by name
    for step in steps:
        if (source := _source_to_run(step)) is None:
            continue
        name = _name_of_value(step.at, source)
        if (known := network.means.get(name, network.earlier_means.get(name))) is not None:
            values[name] = network.means[name] = known
        else:
            missing.setdefault(source["prompts"], {})[name] = (step.at, source)
    for wanted in missing.values():
        values |= yield from _mean_values(network, wanted)
    for index, step in enumerate(steps):
        if source := _source_to_run(step):
            steps[index] = step.replaced(value=values[_name_of_value(step.at, source)])
    return Edits(steps, sent["functions"], sent["text"])


def values_of_steps(network: Network, steps: list[SentStep]) -> Work[dict[int, torch.Tensor]]:
    """A program: what this model has on the sources of another model's patches, by their index."""
    edits = yield from load_edits(network, {"steps": steps, "functions": [], "text": []})
    return {index: vars(step)["value"] for index, step in enumerate(edits.steps)}


def _source_to_run(step: Step) -> ValueSource | None:
    """None for a step that came with its value: the user's own, or another model's."""
    if step.source is None or vars(step)["value"] is not None:
        return None
    assert "lender" not in step.source, "the client fetches such values"
    return step.source


def _mean_values(
    network: Network, wanted: dict[str, tuple[Place, ValueSource]]
) -> Work[dict[str, torch.Tensor]]:
    """The mean at each place, over prompts that all the sources share. A patch has one prompt."""
    places = [place for place, _ in wanted.values()]
    prompts = next(iter(wanted.values()))[1]["ids"]
    record = record_for([(each["layer"], each["part"], each["head"]) for each in places])
    sums: dict[str, torch.Tensor] = {}
    at_once = network.budget.growth * TOKENS_IN_A_PASS // max(map(len, prompts))
    for at in spans(len(prompts), at_once):
        activations = yield from run_pass(network, prompts[at], record, may_share=False)
        for name, (place, source) in wanted.items():
            rows = Rows(source["positions"][at])
            values = at_place(network, activations, place, rows).float()
            total = values.sum(0) if source["pooled"] else rows.pad(values[None])[0].sum(0)
            sums[name] = total + sums.get(name, 0)
    for name, (_, source) in wanted.items():
        sums[name] /= sum(map(len, source["positions"])) if source["pooled"] else len(prompts)
        if source["is_mean"]:
            network.means[name] = sums[name]
    return sums


def _name_of_value(place: Place, source: ValueSource) -> str:
    return f"{place['layer']} {place['part']} {place['head']} {source['key']}"
