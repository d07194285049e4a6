"""GPT-2's indirect-object circuit (Wang et al., 2022), followed back from the output."""

import random

import lexframe_remote as lfr

NAMES = ["Mary", "John", "Alice", "Tom", "Emma", "Paul", "Kate", "James", "Anna", "Peter"]
TEXT = "When {} and {} reached the station, {} handed a ticket to"  # model-written
frame, draw, prompts = lfr.LexFrame("gpt2"), random.Random(0), []
for _ in range(16):
    receiver, giver, *others = draw.sample(NAMES, 5)
    text = TEXT.format(*draw.sample([receiver, giver], 2), giver)
    target = lfr.Contrast(lfr.Answer(receiver), lfr.Answer(giver))
    prompts.append(lfr.Prompt(text, source=TEXT.format(*others), target=target))

circuit, receivers = [], ["output"]
stages = [
    ("name_movers", 3, "q"),
    ("s_inhibition", 4, "v"),
    ("induction", 3, "qk"),
    ("early", 5, ""),
]
for name, count, inputs in stages:
    paths = lfr.summarise(frame.paths_many(prompts, to=receivers, through_mlps=name == "early"))
    paths.plot().savefig(f"{name}.png")
    effects = paths.strongest_heads(100)  # a head that helps loses from the source
    heads = sorted(effects.keys() - circuit, key=effects.get)[:count]
    print(name, {head: round(effects[head], 2) for head in heads})
    circuit, receivers = circuit + heads, [f"{head}.{each}" for head in heads for each in inputs]

frame.attention(prompts[0].text).plot(circuit[0]).savefig("attention.png")
keep = lfr.Keep(circuit, mean=[prompt.source for prompt in prompts])
kept = lfr.summarise(frame.sweep_many(prompts, {"the circuit": keep}))["share"]
print(f"{len(circuit)} heads keep {kept.mean[0]:.0%} [{kept.low[0]:.0%}, {kept.high[0]:.0%}]")
