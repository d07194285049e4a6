"""Where does a fact come from? Causal tracing (Meng et al., 2022), on 24 model-written prompts."""

from dataclasses import replace
from pathlib import Path

import lexframe_remote as lfr

frame = lfr.LexFrame("smollm2")
rows = lfr.read_prompts(Path(__file__).with_name("facts.csv"))
facts = [replace(row, target=lfr.Answer(row.columns["answer"])) for row in rows]


def subject(fact, token=None):
    return lfr.At(fact.columns["subject"], token=token)


# Drown the subject in noise, then give back one true state: its last token's, or the prompt's.
noise = 3 * float(frame.states([fact.text for fact in facts], layers=0).std())
noisy = [
    replace(
        fact,
        source=fact.text,
        edits=[lfr.Noise(0, noise, position=subject(fact))],
        positions=[subject(fact, -1), -1],
    )
    for fact in facts
]
lfr.summarise(frame.patch_many(noisy)).plot().savefig("restored.png")


def knock_outs(fact):
    """The last position cannot attend to the subject in five layers around each (Geva et al.)."""
    around = {layer: range(layer - 2, layer + 3) for layer in range(3, frame.depth - 1)}
    return {layer: lfr.Mask(window, subject(fact)) for layer, window in around.items()}


masked = lfr.summarise(frame.sweep_many(facts, knock_outs))
masked.plot().savefig("knocked_out.png")
effects = masked["effects"]
worst = effects.mean.argmin()
interval = f"[{effects.low[worst]:.2f}, {effects.high[worst]:.2f}]"
print(f"Masked around layer {worst + 3}: {effects.mean[worst]:.2f} nats {interval}")
