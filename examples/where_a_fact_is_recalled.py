"""At which layer does the model move "which tower?" from the subject to the last position?"""

import lexframe_remote as lfr

frame = lfr.LexFrame("smollm2")
prompt = "The Eiffel Tower is located in the city of"
other = "The Colosseum is located in the city of"

# Order 1 can fetch the answer from the prefix. Order 0 shows when the state itself holds it.
for method, reading in frame.compare(prompt, track=[" Paris"]).items():
    layer = reading.first_layer(" Paris", settled=True)[0]
    print(f"{method:>6} settles on Paris at layer {layer:.0f}")

# A reading is no proof, so test it: swap in the other prompt's state at two places.
patched = frame.patch(
    prompt,
    source=other,
    target=lfr.Contrast(" Paris", " Rome"),
    positions=[frame.find(prompt, "Eiffel Tower")[-1], -1],
    source_positions=[frame.find(other, "Colosseum")[-1], -1],
)
moved = patched.effects / (patched.source - patched.base)
print("\nShare of the way to Rome\nlayer  subject  last")
for layer, (subject, last) in list(zip(patched.layers, moved, strict=True))[::3]:
    print(f"{layer:>5}  {subject:>7.0%}  {last:>4.0%}")
