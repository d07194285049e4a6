"""Can the model be made to say London, and which direction disturbs the rest least?"""

import lexframe_remote as lfr

frame = lfr.LexFrame("smollm2")
prompt = "The Eiffel Tower is located in the city of"
print("unsteered:", repr(frame.generate(prompt, max_new_tokens=12).text))

for direction in ("fisher", "readout", "basis"):
    steered = frame.steer(prompt, toward=" London", layer=24, direction=direction, margin=0.1)
    if not steered.flipped:
        print(f"{direction}: no step up to |x| flips the answer")
        continue
    text = frame.generate(prompt, edits=[steered.edit], max_new_tokens=12).text
    print(f"{direction}: step {steered.step:.2f} |x|, side {steered.side:.2f} nats, {text!r}")
