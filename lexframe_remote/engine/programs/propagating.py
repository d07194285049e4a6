"""What a layer's state loses when a write is removed where it is made, as by a hook.

The rest of its layer then responds: the MLP to attention and its heads, and a norm to a neuron.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Activations, Record
from ..edits.steps import SetUnits, SetValue, step_at
from ..network import Network
from ..passes.variants import Variant, run_variants, variants_at_once
from ..rows import spans

if TYPE_CHECKING:
    from ..protocols import Work
    from .neurons import Neuron

# Along the axis of parts, which starts with the layer, attention and the MLP.
ATTENTION, FIRST_HEAD = 1, 3


def propagated(
    network: Network,
    passes: list[Activations],
    writes: torch.Tensor,
    of_source: torch.Tensor | None,
    heads: bool,
    neurons: list[Neuron],
) -> Work[None]:
    """Replace, in ``writes`` [layer, B, part, d], those that their own layer responds to.

    A write becomes zero, or the one ``of_source``. For neurons, the source's pass is the second.
    """
    activations, first_neuron = passes[0], FIRST_HEAD + heads * network.architecture["heads"]
    at_once = variants_at_once(network, activations, 2)
    for layer in range(1, network.depth + 1):
        shape, cells, variants = network.shape(layer), [], []
        parts: dict[int, int | None] = {ATTENTION: None} if shape["mixer"] else {}
        parts |= {FIRST_HEAD + head: head for head in range(shape["heads"] if heads else 0)}
        for sequence, ids in enumerate(activations.sequences):
            last, steps = len(ids) - 1, {}
            for part, head in parts.items():
                value = None if of_source is None else of_source[layer - 1, sequence, part]
                steps[part] = SetValue(step_at(layer, "attention", [last], head), value=value)
            for slot, neuron in enumerate(each for k, each in neurons if k == layer):
                steps[first_neuron + slot] = _of_neuron(passes, layer, neuron, last)
            own = activations.edits.of_sequence(sequence, [layer])
            variants += [Variant(sequence, layer - 1, [*own, each]) for each in steps.values()]
            cells += [(sequence, part) for part in steps]
        true = activations.last_rows().take(activations.states[layer]).to(writes)
        for at in spans(len(variants), at_once):
            ran = yield from run_variants(network, activations, variants[at], layer, Record())
            sequences, slots = map(list, zip(*cells[at], strict=True))
            changed = ran.last_rows().take(ran.states[layer]).to(writes)
            writes[layer - 1, sequences, slots] = true[sequences] - changed


def _of_neuron(passes: list[Activations], layer: int, neuron: int, position: int) -> SetUnits:
    values = passes[-1].neurons[layer][0, -1]
    units = (torch.arange(len(values), device="cpu") == neuron)[None]
    return SetUnits(
        step_at(layer, "neurons", [position]), units, value=values if passes[1:] else None
    )
