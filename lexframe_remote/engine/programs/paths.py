"""Path patching. A receiver alone gets the input  x + (the sender's write on the source - its own).

Each sender is one variant of the sequence. First comes what each receiver gets, from the unpatched
pass. Then the model runs from the first receiver on, and everything responds.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..checks.compare import is_close
from ..network import Network
from ..passes.activations import Activations
from ..passes.edited import studied_pass
from ..passes.nulls import jitter, rounded_otherwise, spread_over
from ..passes.observing import wanted_pass
from ..passes.variants import Variant, lasting_steps, resumed_pass, set_step
from ..rows import Rows, spans, whole_rows
from ..targets import Targets
from ..writes import writes_of_heads

if TYPE_CHECKING:
    from ..passes.steps import EditStep
    from ..targets import OfTargets
    from ..types import HeadInput, Pass, Receiver, TargetSets, Work

    # A layer, and a head in it or else its MLP.
    Sender = tuple[int, int | None]

    class Edges(OfTargets):
        base: torch.Tensor
        source: torch.Tensor
        senders: list[Sender]
        effects: torch.Tensor  # [sender]
        noise: torch.Tensor


# Writes differ widely in their errors, and each null among them costs only a row of the head.
NULL_WRITES = 48


def paths(
    network: Network,
    ids: list[int],
    source: list[int],
    positions: list[int],
    source_positions: list[int],
    sets: TargetSets,
    receivers: list[Receiver],
    through_mlps: bool,
    edits: list[EditStep],
    source_edits: list[EditStep],
) -> Work[Edges]:
    """Without ``receivers``, the paths end at the output."""
    layers = range(1, network.depth + 1)
    last = max((each["layer"] for each in receivers), default=network.depth)
    wanted = wanted_pass([ids], [0, *layers], layers, layers[:last])
    other = yield from studied_pass(network, {**wanted, "sequences": [source]}, source_edits)
    activations = yield from studied_pass(network, wanted, edits)
    targets = Targets(network, activations, [sets], activations.last_rows())
    base, of_source = (
        targets.from_states(each.states[network.depth][:, -1], targets.each)
        for each in (activations, other)
    )
    patcher = Patcher(network, activations, receivers, through_mlps)
    senders, pieces = (yield from patcher.senders()), [base[:0]]
    places, baseline, noise = (Rows([positions]), Rows([source_positions])), base, 0 * base
    kept = 2 + 3 * len({each["layer"] for each in receivers})
    at_once = network.budget.pass_sequences(len(ids), kept)

    def values(some: list[Sender], changes: torch.Tensor) -> Work[torch.Tensor]:
        found = []
        for at in spans(len(some), at_once):
            finals = yield from patcher.finals(some[at], changes[at])
            found.append(targets.from_states(finals, targets.each))
        return torch.cat(found)

    if network.is_half() and senders:
        of_nulls = yield from values(*(yield from _nulls(patcher, wanted, senders, places[0])))
        baseline = of_nulls[:1]
        noise = (of_nulls[1:] - baseline).square().mean(0, keepdim=True).sqrt()
    network.expect(len(senders))
    for at in spans(len(senders), at_once):
        changes = _changes(network, (activations, other), places, senders[at])
        pieces.append((yield from values(senders[at], changes)) - baseline)
        network.advance(len(changes))
    effects = torch.cat(pieces)
    return {
        **(yield from targets.judged(activations)),
        "base": base,
        "source": of_source,
        "senders": senders,
        "effects": effects,
        "noise": noise,
    }


def _nulls(
    patcher: Patcher, wanted: Pass, senders: list[Sender], rows: Rows
) -> Work[tuple[list[Sender], torch.Tensor]]:
    """Senders and their changes: first no change at all, which is the baseline, and then nulls."""
    network, activations = patcher.network, patcher.activations
    if not (patcher.receivers or patcher.through_mlps):  # then no layer runs on a change
        twin = yield from rounded_otherwise(network, activations, wanted)
        some = sorted(set(spread_over(senders, NULL_WRITES)), key=senders.index)
        changes = _changes(network, (activations, twin), (rows, rows), some)
    else:
        some, device = spread_over(senders), network.devices[network.depth]
        changes = torch.zeros(len(some), *activations.states[0].shape[1:], device=device)
        for seed, (layer, _) in enumerate(some):
            x = rows.take(activations.states[patcher.first_rounded(layer)])
            changes[seed, rows.positions[0]] = jitter(x, network.dtype, seed).to(device)
    return [some[0], *some], torch.cat([0 * changes[:1], changes])


def _changes(
    network: Network,
    passes: tuple[Activations, Activations],
    places: tuple[Rows, Rows],
    senders: list[Sender],
) -> torch.Tensor:
    """[sender, T, d]: its write on the source less its own, at the patched positions."""
    device, length = network.devices[network.depth], len(passes[0].sequences[0])
    changes = torch.zeros(len(senders), length, network.width, device=device)
    for layer in dict.fromkeys(layer for layer, _ in senders):
        slots = [slot for slot, sender in enumerate(senders) if sender[0] == layer]
        heads = [head for slot in slots if (head := senders[slot][1]) is not None]
        for sign, activations, rows in zip((-1, 1), passes, places, strict=True):
            writes = [rows.take(activations.writes["mlp"][layer])[None].to(device)]
            if heads:  # which come before their layer's MLP
                writes.insert(
                    0, writes_of_heads(network, activations, layer, rows, heads).to(device)
                )
            here = changes[slots[0] : slots[-1] + 1]
            here[:, places[0].positions[0]] += sign * torch.cat(writes)[: len(slots)].float()
    return changes


class Patcher:
    """Sends changes [sender, T, d] along the paths to the receivers. Senders ascend."""

    def __init__(
        self,
        network: Network,
        activations: Activations,
        receivers: list[Receiver],
        through_mlps: bool,
    ) -> None:
        self.network, self.activations, self.receivers = network, activations, receivers
        self.through_mlps, self.rows = through_mlps, whole_rows([len(activations.sequences[0])])
        self.positions = self.rows.positions[0]
        self.layers = sorted({receiver["layer"] for receiver in receivers})
        self.mlps = {receiver["layer"] for receiver in receivers if receiver["head"] is None}

    def senders(self) -> Work[list[Sender]]:
        """Those before some receiver."""
        last = self.layers[-1] if self.layers else self.network.depth + 1
        found: list[Sender] = []
        for layer in range(1, last):
            found += [(layer, head) for head in [*range(self.network.shape(layer)["heads"]), None]]
        if last in self.mlps and (yield from self._mlp_sees_attention(last)):
            found += [(last, head) for head in range(self.network.shape(last)["heads"])]
        return found

    def finals(self, senders: list[Sender], changes: torch.Tensor) -> Work[torch.Tensor]:
        """The last token's final state, [sender, d]."""
        network, depth = self.network, self.network.depth
        wanted = [layer - 1 for layer in self.layers] or [depth]
        if self.through_mlps:
            arriving = yield from self._through_mlps(senders, changes, wanted)
        else:
            arriving = self._directly(senders, changes, wanted)
        if not self.layers:
            return arriving[depth][:, -1]
        live = self._unpatched(wanted[0], len(senders))
        for layer, until in zip(self.layers, [*wanted[1:], depth], strict=True):
            steps = yield from self._into_heads(layer, live, arriving[layer - 1])
            if layer in self.mlps:
                writes = yield from self._into_mlp(layer, arriving[layer - 1], senders, changes)
                for own, write in zip(steps, writes, strict=True):
                    own.append(set_step(layer, "mlp", self.positions, write))
            # The edits come last, so a receiver that is ablated stays so.
            lasting = lasting_steps(self.activations, 0, range(layer, until + 1))
            variants = [
                Variant(0, layer - 1, own + lasting, x) for own, x in zip(steps, live, strict=True)
            ]
            live = (yield from resumed_pass(network, self.activations, variants, until)).states[
                until
            ]
        return live[:, -1]

    def first_rounded(self, layer: int) -> int:
        """The first state in which a change made at this layer is rounded."""
        arrivals = [] if self.through_mlps else [k - 1 for k in self.layers if k > layer]
        return min(arrivals, default=layer)

    def _unpatched(self, layer: int, count: int) -> torch.Tensor:
        return self.activations.states[layer].expand(count, -1, -1)

    def _directly(
        self, senders: list[Sender], changes: torch.Tensor, wanted: list[int]
    ) -> dict[int, torch.Tensor]:
        """The states after the ``wanted`` layers, with each change that has been made by then."""
        carried, found = torch.zeros_like(changes), {}
        for layer in range(wanted[-1] + 1):
            if layer > 0:
                sent = [slot for slot, sender in enumerate(senders) if sender[0] == layer]
                carried *= self.network.shape(layer)["keep"]
                carried[sent] = changes[sent]
                carried = self.activations.edits_at(layer, self.rows).surviving(carried)
            if layer in wanted:
                x = self.activations.states[layer]
                changed = x + carried.to(x.device)
                found[layer] = changed.to(x.dtype) if self.layers else changed  # the head takes any
        return found

    def _through_mlps(
        self, senders: list[Sender], changes: torch.Tensor, wanted: list[int]
    ) -> Work[dict[int, torch.Tensor]]:
        """The same, where the MLPs on the way respond and every other head is held."""
        found = {layer: self._unpatched(layer, len(senders)).clone() for layer in wanted}
        variants = []
        for sender, change in zip(senders, changes, strict=True):
            start = (sender if self.network.route.grows_batches else senders[0])[0] - 1
            if sender[0] <= wanted[-1]:
                steps = self._held(range(start + 1, wanted[-1] + 1), sender, change)
                variants.append(Variant(0, start, steps))
        if variants:
            ran = yield from resumed_pass(
                self.network, self.activations, variants, wanted[-1], wanted
            )
            for layer in found.keys() & ran.states.keys():
                found[layer][: len(ran.states[layer])] = ran.states[layer]
        return found

    def _held(self, layers: range, sender: Sender, change: torch.Tensor) -> list[EditStep]:
        """The steps under which attention writes as it did, and only the sender differently."""
        activations = self.activations
        lasting = lasting_steps(activations, 0, layers)
        steps = [step for step in lasting if step["place"]["part"] in ("state", "mlp", "neurons")]
        for layer in (each for each in layers if self.network.shape(each)["mixer"]):
            writes = [
                activations.seen_attention(layer)[0],
                activations.writes["attention"][layer][0],
            ]
            if layer == sender[0] and sender[1] is not None:
                writes = [write + change.to(write.device) for write in writes]
            steps.append(set_step(layer, "attention", self.positions, writes[0]))
            if layer in activations.seen:  # an edit may have changed it after the MLP saw it
                late = set_step(layer, "attention", self.positions, writes[1])
                late["propagate"] = False
                steps.append(late)
        if sender[1] is None and sender[0] in layers:
            write = activations.writes["mlp"][sender[0]][0]
            steps.append(
                set_step(sender[0], "mlp", self.positions, write + change.to(write.device))
            )
        return steps

    def _into_heads(
        self, layer: int, live: torch.Tensor, arriving: torch.Tensor
    ) -> Work[list[list[EditStep]]]:
        """For each sender, the steps that give the receiving heads their new outputs."""
        inputs: dict[int, set[HeadInput]] = {}
        for receiver in (each for each in self.receivers if each["layer"] == layer):
            if receiver["head"] is not None and receiver["input"] is not None:
                inputs.setdefault(receiver["head"], set()).add(receiver["input"])
        steps: list[list[EditStep]] = [[] for _ in live]
        if not inputs:
            return steps
        choices = [set(each) for each in dict.fromkeys(map(frozenset, inputs.values()))]
        outputs = yield from self.network.route.received(
            self.activations, layer, (live, arriving), choices
        )
        every_head = range(self.network.shape(layer)["heads"])
        for choice, mixed in zip(choices, outputs, strict=True):
            units = torch.tensor([[inputs.get(head) == choice for head in every_head]])
            for own, value in zip(steps, mixed, strict=True):
                step = set_step(layer, "heads", self.positions, value)
                step["units"] = units
                own.append(step)
        return steps

    def _into_mlp(
        self, layer: int, arriving: torch.Tensor, senders: list[Sender], changes: torch.Tensor
    ) -> Work[torch.Tensor]:
        """Its write for each sender, of which its own layer's heads are some."""
        variants = []
        for sender, change, x in zip(senders, changes, arriving, strict=True):
            is_mlp_here = sender == (layer, None)
            held = self._held(range(layer, layer + 1), (0, None) if is_mlp_here else sender, change)
            variants.append(Variant(0, layer - 1, held, x))
        ran = yield from resumed_pass(
            self.network, self.activations, variants, layer, writes=[layer]
        )
        return ran.writes["mlp"][layer]

    def _mlp_sees_attention(self, layer: int) -> Work[bool]:
        """In a parallel block it does not. The edits are left out, since they might hide it."""
        if self.network.shape(layer)["mixer"] is None:
            return False
        x = self.activations.states[layer - 1][0]
        variants = [
            Variant(0, layer - 1, [set_step(layer, "attention", self.positions, write)])
            for write in (0 * x, x.flip(-1))
        ]
        ran = yield from resumed_pass(
            self.network, self.activations, variants, layer, writes=[layer]
        )
        without, with_some = ran.writes["mlp"][layer]
        return not is_close(without, with_some)
