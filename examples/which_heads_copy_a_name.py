"""Which attention heads make the model say "Mary" and not "John"?"""

import numpy as np

import lexframe_remote as lfr

frame = lfr.LexFrame("smollm2")
prompt = "When Mary and John went to the store, John gave a drink to"
swapped = "When Mary and John went to the store, Mary gave a drink to"
target = lfr.Contrast(" Mary", " John")

found = frame.attribute(prompt, target=target, source=swapped, heads=True)
effects = found.head_effects
strongest = list(zip(*np.unravel_index(np.argsort(-effects, None)[:3], effects.shape), strict=True))
for row, head in strongest:
    print(f"layer {found.layers[row]}, head {head}: {effects[row, head]:+.2f}")

# Check in the complete model: give those heads what they write for the swapped prompt.
edits = [lfr.Patch(found.layers[row], swapped, part="attention", head=h) for row, h in strongest]
after = frame.read(prompt, method="logit", layers=-1, track=[" Mary", " John"], edits=edits)
gap = (after.coefficient(" Mary") - after.coefficient(" John")).item()
print(f"Mary over John: {found.base:+.2f} logits, and {gap:+.2f} with the three heads patched")
