"""Steering by each direction, judged by transformers alone. Give a text file, such as WikiText."""

import argparse
from pathlib import Path

import numpy as np
import torch
from shared import MODEL, load, print_header, print_row

import lexframe_remote as lfr
from lexframe_remote.studies.steering_study import unrelated_word

LENGTH, MARGIN = 24, 0.1
ARMS = [("readout", "inf"), ("basis", "inf"), ("fisher", "inf"), ("basis", 1), ("fisher", 1)]


def output(model, ids, edit=None):
    def add(_, __, state):
        state[0, -1] += torch.tensor(edit.vector if edit else 0.0)

    block = model.model.layers[(edit.layer if edit else 1) - 1]
    with torch.no_grad(), block.register_forward_hook(add):
        return model(torch.tensor([ids])).logits[0, -1].double()


def judged(model, ids, found, is_runner_up):
    """The KL among the other tokens, or NaN if the token is not the top one."""
    before, after, token = (
        output(model, ids),
        output(model, ids, found.edit),
        int(found.target.ids[0]),
    )
    others = torch.ones(len(before), dtype=torch.bool)
    others[[token, int(before.argmax())] if is_runner_up else [token]] = False
    first, second = before[others].log_softmax(0), after[others].log_softmax(0)
    return float(first.exp() @ (first - second)) if after.argmax() == token else np.nan


def summary(values):
    reached = np.array([each for each in values if not np.isnan(each)])
    if not len(reached):
        return f"0 of {len(values)}", "-"
    means = np.random.default_rng(0).choice(reached, (2000, len(reached))).mean(1)
    low, high = np.quantile(means, [0.025, 0.975])
    return f"{len(reached)} of {len(values)}", f"{reached.mean():.4f} [{low:.4f}, {high:.4f}]"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--layers", type=int, nargs="+", default=[15, 24])
    parser.add_argument("--states", type=int, default=32)
    options = parser.parse_args()
    frame, model = lfr.LexFrame(options.model, progress=False), load(options.model)[0]
    texts = frame.sequences(options.text, most=100 * options.states, length=LENGTH)[::100]
    words = [unrelated_word(frame, ids, np.random.default_rng(i)) for i, ids in enumerate(texts)]
    print_header("Layer", "Direction", "Order", "Runner-ups", "Side", "Words", "KL")
    for layer in options.layers:
        for direction, order in ARMS:
            how = {"layer": layer, "direction": direction, "order": order, "margin": MARGIN}
            near = [judged(model, ids, frame.steer(ids, **how), True) for ids in texts]
            far = [
                judged(model, ids, frame.steer(ids, toward=word, **how), False)
                for ids, word in zip(texts, words, strict=True)
            ]
            print_row(layer, direction, order, *summary(near), *summary(far))


if __name__ == "__main__":
    main()
