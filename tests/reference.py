"""The method, slowly and plainly: transformers' own forward pass under PyTorch hooks."""

import functools
import re
from contextlib import ExitStack

import numpy as np
import torch

MIXERS = "self_attn attn attention self_attention linear_attn mixer mamba conv temporal_block"
MIXERS += " mlstm_layer"


def mixer_of(block):
    found = [getattr(block, name, None) for name in MIXERS.split()]
    mixers = [each for each in found if isinstance(each, torch.nn.Module)]
    return next((each for each in mixers if not re.search("(MLP|MoE)$", type(each).__name__)), None)


@functools.lru_cache(4)
def blocks(model):
    return next(
        module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList)
        and not re.search("vis|audio|image", name)
        and any(mixer_of(block) is not None for block in module)
    )


def first_of(module, *names):
    return next(getattr(module, name) for name in names if hasattr(module, name))


def final_norm(model):
    return first_of(
        model.get_decoder(), "norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f"
    )


def attention(model, layer):
    return mixer_of(blocks(model)[layer - 1])


def projection(model, layer):
    return first_of(attention(model, layer), "o_proj", "c_proj", "dense", "out_proj")


def writer(model, layer, part):
    """The module whose output is added to the stream."""
    block = blocks(model)[layer - 1]
    if hasattr(block, "post_feedforward_layernorm"):
        return block.post_feedforward_layernorm if part == "mlp" else block.post_attention_layernorm
    return block.mlp if part == "mlp" else projection(model, layer)


def on_output(module, change):
    """A hook. ``change`` gets the input and the output, and may return a new output."""

    def hook(_, args, kwargs, output):
        is_pair = isinstance(output, tuple | list)
        new = change(args[0] if args else kwargs["hidden_states"], output[0] if is_pair else output)
        return None if new is None else (new, *output[1:]) if is_pair else new

    return lambda: module.register_forward_hook(hook, with_kwargs=True)


def on_state(model, layer, change):
    if layer == len(blocks(model)):
        return on_output(blocks(model)[-1], lambda _, x: change(x))

    def hook(_, args, kwargs):
        new = change(args[0] if args else kwargs["hidden_states"])
        if new is not None:
            return ((new, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": new})

    return lambda: blocks(model)[layer].register_forward_pre_hook(hook, with_kwargs=True)


def run(model, ids, hooks=()):
    """The states [layer, sequence, position, d] and the logits."""
    states = []
    watchers = [
        on_state(model, k, lambda x: states.append(x.clone()))
        for k in range(len(blocks(model)) + 1)
    ]
    with ExitStack() as stack:
        for register in [*hooks, *watchers]:
            stack.enter_context(register())
        logits = model(input_ids=torch.atleast_2d(torch.as_tensor(ids)), use_cache=False).logits
    return torch.stack(states), logits


def seen(model, ids, module, hooks=()):
    """A module's input and output."""
    found = []
    watch = on_output(module, lambda *pair: found.extend(each.clone() for each in pair))
    run(model, ids, [*hooks, watch])
    return found


def output_from(model, ids, x):
    """The model's own logits, if its last layer gave x."""
    return run(model, ids, [on_state(model, len(blocks(model)), lambda _: x)])[1]


def uncapped_logits(model, x):
    return model.get_output_embeddings()(final_norm(model)(x))


def probabilities(model, x):
    logits, cap = uncapped_logits(model, x), getattr(model.config, "final_logit_softcapping", None)
    return (logits if cap is None else cap * torch.tanh(logits / cap)).softmax(-1)


def coefficients(model, x):
    logits = uncapped_logits(model, x)
    return logits - logits.mean(-1, keepdim=True)


def write(model, ids, layer, part, head=None, hooks=()):
    """[position, d]"""
    if part == "layer":
        return sum(write(model, ids, layer, each, None, hooks) for each in ("attention", "mlp"))
    if head is None:
        return seen(model, ids, writer(model, layer, part), hooks)[1][0]
    output = projection(model, layer)
    mixed, whole = (each[0] for each in seen(model, ids, output, hooks))
    alone = torch.zeros_like(mixed).unflatten(-1, (model.config.num_attention_heads, -1))
    alone[:, head] = mixed.view_as(alone)[:, head]
    share, norm = output(alone.flatten(1)) - output(0 * mixed), writer(model, layer, "attention")
    if norm is output:
        return share
    gain = norm.weight + model.config.model_type.startswith("gemma")
    return (
        gain * share * (whole.square().mean(-1, keepdim=True) + model.config.rms_norm_eps) ** -0.5
    )


def through_layer(model, layer, x, typical=None, ids=None, edits=()):
    """The model's own layer on [sequence, position, d], or with its typical attention."""

    def replace(y, a):
        fitted = y @ torch.tensor(typical["matrix"]).T + torch.tensor(typical["bias"])
        return torch.cat([a[:, :1], fitted[:, 1:]], dim=1)

    hooks = [on_state(model, layer - 1, lambda _: x.clone())]
    if typical and attention(model, layer) is not None:
        hooks.append(on_output(attention(model, layer), replace))
    return run(model, [ids or [0] * x.shape[1]] * len(x), [*hooks, *edits])[0][layer]


def over_prefix(model, layer, own, prefix, ids, edits=()):
    """Sequence t is the prefix stream with position t taken from the own stream."""
    is_own = torch.eye(len(own), dtype=torch.bool)[..., None]
    return (
        through_layer(model, layer, torch.where(is_own, own, prefix), None, ids, edits).diagonal().T
    )


def transport(
    model, states, start, order, calibration=None, moved=None, ids=None, hooks=lambda *_: ()
):
    """From the true ``states`` [layer, position, d]. ``moved`` starts the top stream.

    ``ids`` matter only where each layer gets an embedding of its own. ``hooks(layer, has_heads)``
    gives those of an edited layer.
    """
    top = states[start] if moved is None else moved
    streams = [top] if order == "inf" else [states[start]] * order + [top]
    for layer in range(start + 1, len(states)):
        if order == "inf":
            streams = [over_prefix(model, layer, streams[0], states[layer - 1], ids, hooks(layer))]
            continue
        lowest = through_layer(
            model, layer, streams[0][None], calibration.maps[layer], ids, hooks(layer, False)
        )[0]
        higher = [
            over_prefix(model, layer, streams[i + 1], streams[i], ids, hooks(layer))
            for i in range(order)
        ]
        streams = [lowest, *higher]
    return streams[-1]


def ridge(y, a, penalty):
    """The matrix and the bias."""
    centred = y - y.mean(0)
    scatter = centred.T @ centred
    scatter += penalty * np.eye(len(scatter))
    matrix = np.linalg.solve(scatter, centred.T @ (a - a.mean(0))).T
    return matrix, a.mean(0) - matrix @ y.mean(0)


def typical_attention(model, sequences, layer):
    pairs = [seen(model, ids, attention(model, layer)) for ids in sequences]

    def rows(chosen):
        return [np.concatenate([pair[i][0].double().numpy() for pair in chosen]) for i in (0, 1)]

    def error(train, test, penalty):
        matrix, bias = ridge(*rows(train), penalty)
        y, a = rows(test)
        return np.square(y @ matrix.T + bias - a).sum()

    even, odd = pairs[::2], pairs[1::2]
    y = rows(pairs)[0]
    best = min(
        np.logspace(-7, 3, 81) * len(y) * y.var(0).mean(),
        key=lambda r: error(even, odd, r) + error(odd, even, r),
    )
    return ridge(*rows(pairs), best)


def whole_distribution(reading):
    """[layer, position, vocabulary], from a reading that kept every token."""
    probs = np.zeros(reading.probs.shape)
    np.put_along_axis(probs, reading.ids, reading.probs, axis=-1)
    return probs
