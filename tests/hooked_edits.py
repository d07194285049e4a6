"""Each kind of edit as plain PyTorch hooks, written from the manual's words alone."""

import numpy as np
import reference
import torch

import lexframe_remote as lfr

# At one layer: attention's write, then the MLP's, then the state's patches, projections and sums.
STATE_ORDER = [lfr.Patch, lfr.Remove, lfr.Swap, lfr.Add, lfr.Noise]


def positions_of(position, prompt_length, length):
    if position in ("all", "generated"):
        return list(range(0 if position == "all" else prompt_length - 1, length))
    if isinstance(position, slice):
        return list(range(length if position.stop is None else prompt_length))[position]
    return [t % prompt_length for t in (position if isinstance(position, list) else [position])]


def shift(positions, change):
    def hook(x):
        x = x.clone()
        x[0, positions] += change
        return x

    return hook


def hooks_for(model, ids, edits, prompt_length=None):
    """For the tokens ``ids``, of which the first ``prompt_length`` are the prompt."""

    def turn(edit):
        is_write = getattr(edit, "part", "state") != "state"
        return edit.layer, -1 if is_write else STATE_ORDER.index(type(edit))

    hooks = []
    for edit in filter(is_within_a_part, edits):
        hooks += _inner_hooks(model, ids, edit, prompt_length or len(ids))
    for edit in sorted((each for each in edits if not is_within_a_part(each)), key=turn):
        here = positions_of(edit.position, prompt_length or len(ids), len(ids))
        make = _write_hook if turn(edit)[1] < 0 else _state_hook
        hooks.append(make(model, ids, edit, here, list(hooks)))
    return hooks


def is_within_a_part(edit):
    return isinstance(edit, lfr.Keep | lfr.Mask) or getattr(edit, "neuron", None) is not None


def on_input(module, change):
    return lambda: module.register_forward_pre_hook(lambda _, args: (change(args[0].clone()),))


def down_projection(model, layer):
    mlp = reference.blocks(model)[layer - 1].mlp
    return reference.first_of(mlp, "down_proj", "c_proj", "dense_4h_to_h", "fc_out")


def _inner_hooks(model, ids, edit, prompt_length):
    if isinstance(edit, lfr.Keep):
        layers = range(1, len(reference.blocks(model)) + 1)
        return [_keep_hook(model, ids, edit, layer) for layer in layers]
    here = positions_of(edit.position, prompt_length, len(ids))
    layers = edit.layer if isinstance(edit.layer, list) else [edit.layer]
    if isinstance(edit, lfr.Mask):
        sources = positions_of(edit.sources, prompt_length, len(ids))
        return [_mask_hook(model, layer, edit.head, here, sources) for layer in layers]
    down, new = down_projection(model, edit.layer), 0
    others = [edit.source] if isinstance(edit, lfr.Patch) else edit.mean
    if others:
        values = [reference.seen(model, each, down)[0][0] for each in others]
        new = torch.stack([_from_source(edit, each) for each in values]).mean(0)[:, edit.neuron]

    def change(x):
        x[0, torch.tensor(here)[:, None], edit.neuron] = new
        return x

    return [on_input(down, change)]


def _keep_hook(model, ids, edit, layer):
    output, heads = reference.projection(model, layer), model.config.num_attention_heads
    others = [
        reference.seen(model, each, output)[0][0, : len(ids)] for each in edit.mean or [edit.source]
    ]

    def change(x):
        new = torch.stack(others).mean(0).unflatten(-1, (heads, -1))
        for name, position in edit.positions_by_head().items():
            block, head = map(int, name.split("."))
            if block == layer - 1:
                kept = positions_of(position, len(ids), len(ids))
                new[kept, head] = x[0].view_as(new)[kept, head]
        return new.view_as(x)

    return on_input(output, change)


def _mask_hook(model, layer, head, readers, sources):
    def hook(_, args, kwargs):
        mask = kwargs["attention_mask"].repeat(
            1, model.config.num_attention_heads // kwargs["attention_mask"].shape[1], 1, 1
        )
        for reader in readers:
            row = mask[0, slice(None) if head is None else slice(head, head + 1), reader]
            without = row.clone()
            without[:, sources] = -torch.inf
            if (without > -1e30).any():
                row[:] = without
        return args, kwargs | {"attention_mask": mask}

    module = reference.attention(model, layer)
    return lambda: module.register_forward_pre_hook(hook, with_kwargs=True)


def _from_source(edit, values):
    at = -1 if edit.position == "generated" else edit.position
    return values[positions_of(at, len(values), len(values))]


def _state_hook(model, ids, edit, here, earlier):
    x = reference.run(model, ids, earlier)[0][edit.layer, 0, here]
    if isinstance(edit, lfr.Add):
        change = torch.tensor(edit.by_position if edit.vector is None else edit.vector)
    elif isinstance(edit, lfr.Noise):
        randoms = [np.random.default_rng([edit.seed, edit.layer, t]) for t in here]
        change = edit.std * torch.tensor(
            np.array([each.standard_normal(x.shape[-1], "f") for each in randoms])
        )
    elif isinstance(edit, lfr.Patch):
        change = _from_source(edit, reference.run(model, edit.source)[0][edit.layer, 0]) - x
    elif isinstance(edit, lfr.Remove):
        basis = torch.tensor(edit.vectors)
        change = -x @ torch.linalg.pinv(basis) @ basis
    else:
        basis = torch.stack([torch.tensor(edit.first), torch.tensor(edit.second)])
        plain = reference.run(model, ids)[0][edit.layer, 0, here] @ torch.linalg.pinv(basis)
        change = (plain.flip(-1) - x @ torch.linalg.pinv(basis)) @ basis
    return reference.on_state(model, edit.layer, shift(here, change))


def _write_hook(model, ids, edit, here, earlier):
    def write_of(tokens, hooks=()):
        return reference.write(model, tokens, edit.layer, edit.part, edit.head, hooks)

    if getattr(edit, "sources", None) is not None:
        return _without_sources(model, ids, edit, here, earlier)
    new = 0
    if isinstance(edit, lfr.Patch):
        new = _from_source(edit, write_of(edit.source))
    elif edit.mean is not None and edit.position == "all":
        new = torch.cat(list(map(write_of, edit.mean))).mean(0)
    elif edit.mean is not None:
        new = torch.stack([_from_source(edit, write_of(each)) for each in edit.mean]).mean(0)
    hook = shift(here, new - write_of(ids, earlier)[here])
    if edit.propagate and edit.part == "attention":
        writer = reference.writer(model, edit.layer, "attention")
        return reference.on_output(writer, lambda _, write: hook(write))
    return reference.on_state(model, edit.layer, hook)


def value_columns(model, layer):
    """The module that makes the values, and which of its outputs they are."""
    attention = reference.attention(model, layer)
    if hasattr(attention, "v_proj"):
        return attention.v_proj, slice(None)
    return attention.c_attn, slice(2 * model.config.hidden_size, None)


def _without_sources(model, ids, edit, here, earlier):
    """The sources' values are zeroed, and their share of the projection's bias goes too."""
    sources, heads = (
        positions_of(edit.sources, len(ids), len(ids)),
        model.config.num_attention_heads,
    )
    chosen = list(range(heads)) if edit.head is None else [edit.head]
    (maker, columns), output = (
        value_columns(model, edit.layer),
        reference.projection(model, edit.layer),
    )

    def zero(_, values):
        values[0, sources, columns] = 0

    weights, attention = [], reference.attention(model, edit.layer)
    with attention.register_forward_hook(lambda *given: weights.append(given[2][1][0])):
        mixed, whole = reference.seen(model, ids, output, earlier)
    unread = reference.seen(model, ids, output, [*earlier, reference.on_output(maker, zero)])[0]
    mixed = mixed.unflatten(-1, (heads, -1))
    mixed[:, :, chosen] = unread.view_as(mixed)[:, :, chosen]
    share = weights[0][chosen][:, :, sources].sum((0, 2))[:, None] / heads
    new = output(mixed.flatten(2)) - share * output(0 * unread)
    hook = shift(here, (new - whole)[0, here])
    return reference.on_output(output, lambda _, a: hook(a))
