"""Steering to place names of several tokens, judged by what transformers then writes."""

import argparse
import contextlib
import sys
import time
import warnings

import torch
from shared import MODEL, load, print_header, print_row

import lexframe_remote as lfr

PROMPT = "The Eiffel Tower is located in the city of"
# Model-written, before any was tried. Those that a model spells as one token are passed over.
PLACES = """Zagreb, Ljubljana, Reykjavik, Bratislava, Kathmandu, Ouagadougou, Buenos Aires,
Kuala Lumpur, Thessaloniki, Tbilisi, Montevideo, Casablanca, Vladivostok, Addis Ababa, São Paulo,
Antananarivo, Gdańsk, Tegucigalpa, Rio de Janeiro, Ulaanbaatar, Timbuktu, Marrakesh"""
COUNT, TARGET = 20, 0.9


def written(model, ids, edits, count):
    """Greedy, under plain hooks and without a cache."""

    def hook_of(edit):
        def add(_, __, state):
            state[0, edit.position : edit.position + 1] += torch.tensor(edit.vector).to(state)

        return model.model.layers[edit.layer - 1].register_forward_hook(add)

    with torch.no_grad(), contextlib.ExitStack() as hooks:
        for edit in edits:
            hooks.enter_context(hook_of(edit))
        text = list(ids)
        for _ in range(count):
            text.append(int(model(torch.tensor([text])).logits[0, -1].argmax()))
    return text[len(ids) :]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--layer", type=int, default=24)
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    warnings.simplefilter("ignore", lfr.LexFrameWarning)
    frame = lfr.LexFrame(options.model, dtype=options.dtype, progress=False)
    model = load(options.model, getattr(torch, options.dtype))[0]
    names = [f" {name.strip()}" for name in PLACES.split(",")]
    names = [name for name in names if len(frame.tokenizer.tokenize(name)) > 1][:COUNT]
    how = {"layer": options.layer, "direction": "fisher", "order": "inf"}
    print_header("Name", "Tokens", "Moves", "Flipped", "Written", "First token alone", "Seconds")
    whole = first_alone = misjudged = 0
    for name in names:
        began = time.perf_counter()
        found = frame.steer(PROMPT, toward=lfr.Answer(name), whole=True, **how)
        seconds, count = time.perf_counter() - began, len(found.phrase_ids)
        text, short = (
            frame.tokenizer.decode(written(model, found.prompt.ids.tolist(), edits, count))
            for edits in (found.edits, found.edits[:1])
        )
        whole += text.startswith(name)
        first_alone += short.startswith(name)
        misjudged += found.flipped != text.startswith(name)
        print_row(name, count, len(found.edits), found.flipped, text, short, f"{seconds:.1f}")
    print(
        f"\n{whole} of {len(names)} are written whole, and {first_alone} by the first move alone."
    )
    print(f"`flipped` is wrong for {misjudged}.")
    sys.exit(bool(whole < TARGET * len(names) or misjudged))


if __name__ == "__main__":
    main()
