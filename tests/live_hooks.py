"""An edited model as plain PyTorch hooks that act on whatever passes, in a batch of any size.

So they also serve the transports of ``reference``, whose states are not those of the edited pass.
Each sequence of a batch has the same edits.
"""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import reference
import torch
from hooked_edits import down_projection, on_input, positions_of
from reference import on_output, on_state

import lexframe_remote as lfr

TURNS = {lfr.Patch: 0, lfr.Remove: 1, lfr.Swap: 1, lfr.Add: 2, lfr.Noise: 2}


class Edited:
    def __init__(self, model, ids, edits):
        self.model, self.ids, self.edits = model, ids, edits
        self.depth, self.heads = len(reference.blocks(model)), model.config.num_attention_heads
        self.values = {id(edit): self._value(edit) for edit in edits}
        self.states = self.run()[0][:, 0]

    def run(self, more=()):
        hooks = [hook for layer in range(self.depth + 1) for hook in self.hooks(layer)]
        return reference.run(self.model, self.ids, [*hooks, *more])

    def transport(self, start, order, calibration, moved=None):
        """The last states [position, d], through the edited layers."""
        return reference.transport(
            self.model, self.states, start, order, calibration, moved, hooks=self.hooks
        )

    def hooks(self, layer, has_heads=True):
        edits = [edit for edit in self.edits if layer in self._layers(edit)]
        edits = [edit for edit in edits if has_heads or not _needs_heads(edit)]
        unseen, hooks = [], []
        for edit in edits:
            if isinstance(edit, lfr.Keep):
                hooks.append(self._keep(edit, layer))
            elif isinstance(edit, lfr.Mask):
                hooks.append(self._mask(edit, layer))
            elif getattr(edit, "neuron", None) is not None:
                hooks.append(self._neurons(edit, layer))
        for edit in (each for each in edits if _is_write(each)):
            for part in ("attention", "mlp") if edit.part == "layer" else (edit.part,):
                hooks += self._write(edit, layer, part, unseen)

        def after(x):
            return self.state(layer, x - sum(unseen.pop() for _ in list(unseen)))

        return [*hooks, on_state(self.model, layer, after)]

    def state(self, layer, x):
        """The edits of the state after a layer, on [..., position, d]."""
        edits = [each for each in self.edits if layer in self._layers(each) and _is_state(each)]
        for edit in sorted(edits, key=lambda each: TURNS[type(each)]):
            value = self.values[id(edit)][layer]
            if isinstance(edit, lfr.Patch):
                new = value
            elif isinstance(edit, lfr.Add | lfr.Noise):
                new = x + value
            else:
                basis = _basis(edit)
                new = x + (value - x @ torch.linalg.pinv(basis)) @ basis
            x = torch.where(self._here(edit), new, x)
        return x

    def _layers(self, edit):
        if isinstance(edit, lfr.Keep):
            return range(1, self.depth + 1)
        return edit.layer if isinstance(edit.layer, list) else [edit.layer]

    def _positions(self, position):
        return positions_of(position, len(self.ids), len(self.ids))

    def _here(self, edit, name="position"):
        """[position, 1]"""
        here = torch.zeros(len(self.ids), 1, dtype=torch.bool)
        here[self._positions(getattr(edit, name))] = True
        return here

    def links(self, edit):
        """[head, reader, source]"""
        chosen = torch.tensor([edit.head in (None, head) for head in range(self.heads)])
        return chosen[:, None, None] & self._here(edit) & self._here(edit, "sources").T

    def _value(self, edit):
        return {layer: self._value_at(edit, layer) for layer in self._layers(edit)}

    def _value_at(self, edit, layer):
        """What it puts or adds at each position. A write's has one for each part."""
        model, length = self.model, len(self.ids)
        if isinstance(edit, lfr.Keep):
            module = reference.projection(model, layer)
            others = edit.mean or [edit.source]
            return sum(reference.seen(model, e, module)[0][0, :length] for e in others) / len(
                others
            )
        if isinstance(edit, lfr.Add):
            return self._spread(edit, edit.by_position if edit.vector is None else edit.vector)
        if isinstance(edit, lfr.Noise):
            randoms = [np.random.default_rng([edit.seed, layer, t]) for t in range(length)]
            width = model.config.hidden_size
            return edit.std * torch.tensor(
                np.array([e.standard_normal(width, "f") for e in randoms])
            )
        if isinstance(edit, lfr.Swap):
            unedited = reference.run(model, self.ids)[0][layer, 0]
            return (unedited @ torch.linalg.pinv(_basis(edit))).flip(-1)
        if isinstance(edit, lfr.Remove | lfr.Mask):
            return 0
        if _is_state(edit):
            return self._taken(edit, lambda ids: reference.run(model, ids)[0][layer, 0])
        if edit.neuron is not None:
            down = down_projection(model, layer)
            return self._taken(edit, lambda ids: reference.seen(model, ids, down)[0][0])
        return {
            part: self._taken(
                edit, lambda ids, p=part: reference.write(model, ids, layer, p, edit.head)
            )
            for part in (("attention", "mlp") if edit.part == "layer" else (edit.part,))
        }

    def _taken(self, edit, of_prompt):
        """Zero, a source's value or a mean."""
        others = [edit.source] if isinstance(edit, lfr.Patch) else edit.mean
        if others is None:
            return torch.zeros(())
        values = list(map(of_prompt, others))
        if edit.position == "all" and isinstance(edit, lfr.Ablate):
            return torch.cat(values).mean(0)
        at = -1 if edit.position == "generated" else edit.position
        taken = [each[positions_of(at, len(each), len(each))] for each in values]
        return self._spread(edit, torch.stack(taken).mean(0))

    def _spread(self, edit, rows):
        rows = rows if torch.is_tensor(rows) else torch.tensor(rows)
        spread = torch.zeros(len(self.ids), rows.shape[-1])
        spread[self._positions(edit.position)] = rows
        return spread

    def _keep(self, edit, layer):
        is_kept = torch.zeros(len(self.ids), self.heads, dtype=torch.bool)
        for name, position in edit.positions_by_head().items():
            block, head = map(int, name.split("."))
            is_kept[self._positions(position), head] |= block == layer - 1
        others = self.values[id(edit)][layer]
        is_kept = is_kept.repeat_interleave(others.shape[-1] // self.heads, dim=1)
        return on_input(reference.projection(self.model, layer), lambda x: x.where(is_kept, others))

    def _neurons(self, edit, layer):
        def change(x):
            is_set = self._here(edit) & torch.isin(
                torch.arange(x.shape[-1]), torch.tensor(edit.neuron)
            )
            return torch.where(is_set, self.values[id(edit)][layer], x)

        return on_input(down_projection(self.model, layer), change)

    def _mask(self, edit, layer):
        def hook(_, args, kwargs):
            masked = kwargs["attention_mask"] + torch.where(self.links(edit), -torch.inf, 0)
            has_source = (masked > -1e30).any(-1, keepdim=True)
            return args, kwargs | {
                "attention_mask": masked.where(has_source, kwargs["attention_mask"])
            }

        module = reference.attention(self.model, layer)
        return lambda: module.register_forward_pre_hook(hook, with_kwargs=True)

    def _write(self, edit, layer, part, unseen):
        attention, projection = (
            each(self.model, layer) for each in (reference.attention, reference.projection)
        )
        module, kept = reference.writer(self.model, layer, part), {}
        norm = None if module is projection else module

        def note_heads(mixed, output):
            kept.update(mixed=mixed, output=output)

        def note_without_sources(_, args, kwargs):
            with weights_dropped(self.links(edit)) as dropped:
                output = attention.forward(*args, **kwargs)[0]
            share = dropped[0].sum(-1).mean(1)[..., None]
            kept["without"] = output - share * (0 if projection.bias is None else projection.bias)

        def change(_, write):
            new = self.values[id(edit)][layer][part]
            if getattr(edit, "sources", None) is not None:
                new = kept["without"] if norm is None else norm.forward(kept["without"])
            elif edit.head is not None:
                new = write - self._share(layer, edit.head, kept["mixed"], kept["output"]) + new
            new = torch.where(self._here(edit), new, write)
            if edit.propagate:
                return new
            unseen.append(write - new)

        hooks = [on_output(projection, note_heads), on_output(norm or attention, change)]
        if getattr(edit, "sources", None) is not None:
            hooks.append(
                lambda: attention.register_forward_pre_hook(note_without_sources, with_kwargs=True)
            )
        return hooks if part == "attention" else [on_output(module, change)]

    def _share(self, layer, head, mixed, output):
        """A head's write, at the scale that any norm gives the whole."""
        projection, norm = (
            reference.projection(self.model, layer),
            reference.writer(self.model, layer, "attention"),
        )
        is_own = torch.arange(mixed.shape[-1]) * self.heads // mixed.shape[-1] == head
        share = projection.forward(mixed * is_own) - projection.forward(0 * mixed)
        if norm is projection:
            return share
        gain = norm.weight + self.model.config.model_type.startswith("gemma")
        return (
            gain
            * share
            * (output.square().mean(-1, keepdim=True) + self.model.config.rms_norm_eps) ** -0.5
        )


@contextmanager
def weights_dropped(links):
    """Eager attention hands its weights to dropout after the softmax. Gives those that go."""
    dropped = []

    def dropout(x, *_, **__):
        if x.dim() != 4:
            return x
        dropped.append(x * links)
        return x * ~links

    with mock.patch.object(torch.nn.functional, "dropout", dropout):
        yield dropped


def _basis(edit):
    return torch.tensor(
        edit.vectors if isinstance(edit, lfr.Remove) else np.stack([edit.first, edit.second])
    )


def _is_state(edit):
    return not isinstance(edit, lfr.Keep | lfr.Mask) and getattr(edit, "part", "state") == "state"


def _is_write(edit):
    return isinstance(edit, lfr.Ablate | lfr.Patch) and not _is_state(edit) and edit.neuron is None


def _needs_heads(edit):
    is_inner = getattr(edit, "head", None) is not None or getattr(edit, "sources", None) is not None
    return is_inner or isinstance(edit, lfr.Keep)
