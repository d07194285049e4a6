"""The method, slowly and plainly: transformers' own forward pass under PyTorch hooks."""

from contextlib import ExitStack

import numpy as np
import torch


def blocks(model):
    base = model.base_model
    return base.h if hasattr(base, "h") else base.layers


def first_of(module, *names):
    return next(getattr(module, name) for name in names if hasattr(module, name))


def final_norm(model):
    return first_of(model.base_model, "norm", "ln_f", "final_layer_norm")


def attention(model, layer):
    return first_of(blocks(model)[layer - 1], "self_attn", "attn", "attention")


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
        is_pair = isinstance(output, tuple)
        new = change(args[0] if args else kwargs["hidden_states"], output[0] if is_pair else output)
        return None if new is None else (new, *output[1:]) if is_pair else new

    return lambda: module.register_forward_hook(hook, with_kwargs=True)


def on_state(model, layer, change):
    reader = [*blocks(model), final_norm(model)][layer]

    def hook(_, args):
        new = change(args[0])
        return None if new is None else (new, *args[1:])

    return lambda: reader.register_forward_pre_hook(hook)


def run(model, ids, hooks=()):
    """The states [layer, sequence, position, d] and the logits."""
    states = []
    watchers = [on_state(model, k, states.append) for k in range(len(blocks(model)) + 1)]
    with ExitStack() as stack:
        for register in [*hooks, *watchers]:
            stack.enter_context(register())
        logits = model(torch.atleast_2d(torch.as_tensor(ids)), use_cache=False).logits
    return torch.stack(states), logits


def seen(model, ids, module):
    """A module's input and output."""
    found = []
    run(model, ids, [on_output(module, lambda *pair: found.extend(pair))])
    return found


def uncapped_logits(model, x):
    return model.get_output_embeddings()(final_norm(model)(x))


def probabilities(model, x):
    logits, cap = uncapped_logits(model, x), getattr(model.config, "final_logit_softcapping", None)
    return (logits if cap is None else cap * torch.tanh(logits / cap)).softmax(-1)


def coefficients(model, x):
    logits = uncapped_logits(model, x)
    return logits - logits.mean(-1, keepdim=True)


def write(model, ids, layer, part, head=None):
    """[position, d]"""
    if part == "layer":
        return write(model, ids, layer, "attention") + write(model, ids, layer, "mlp")
    if head is None:
        return seen(model, ids, writer(model, layer, part))[1][0]
    output = projection(model, layer)
    mixed, whole = (own[0] for own in seen(model, ids, output))
    alone = torch.zeros_like(mixed).unflatten(-1, (model.config.num_attention_heads, -1))
    alone[:, head] = mixed.view_as(alone)[:, head]
    share, norm = output(alone.flatten(1)) - output(0 * mixed), writer(model, layer, "attention")
    if norm is output:
        return share
    gain = norm.weight + model.config.model_type.startswith("gemma")
    return (
        gain * share * (whole.square().mean(-1, keepdim=True) + model.config.rms_norm_eps) ** -0.5
    )


def through_layer(model, layer, x, typical=None):
    """The model's own layer on [sequence, position, d], or with its typical attention."""

    def replace(y, a):
        fitted = y @ torch.tensor(typical["matrix"]).T + torch.tensor(typical["bias"])
        return torch.cat([a[:, :1], fitted[:, 1:]], dim=1)

    hooks = [on_state(model, layer - 1, lambda _: x)]
    hooks += [on_output(attention(model, layer), replace)] if typical else []
    return run(model, torch.zeros(x.shape[:2], dtype=torch.long), hooks)[0][layer]


def over_prefix(model, layer, own, prefix):
    """Sequence t is the prefix stream with position t taken from the own stream."""
    is_own = torch.eye(len(own), dtype=torch.bool)[..., None]
    return through_layer(model, layer, torch.where(is_own, own, prefix)).diagonal().T


def transport(model, states, start, order, calibration=None, moved=None):
    """From the true ``states`` [layer, position, d]. ``moved`` starts the top stream."""
    top = states[start] if moved is None else moved
    streams = [top] if order == "inf" else [states[start]] * order + [top]
    for layer in range(start + 1, len(states)):
        if order == "inf":
            streams = [over_prefix(model, layer, streams[0], states[layer - 1])]
            continue
        lowest = through_layer(model, layer, streams[0][None], calibration.maps[layer])[0]
        higher = [over_prefix(model, layer, streams[i + 1], streams[i]) for i in range(order)]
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
