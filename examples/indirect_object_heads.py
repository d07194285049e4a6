"""Which of GPT-2's heads name the receiver? Wang et al. (2022), on 20 model-written prompts."""

from dataclasses import replace
from pathlib import Path

import rich

import lexframe_remote as lfr

prompts = []
for row in lfr.read_prompts(Path(__file__).with_name("indirect_objects.csv")):
    receiver, giver = (lfr.Answer(row.columns[name]) for name in ("receiver", "giver"))
    prompts.append(replace(row, target=lfr.Contrast(receiver, giver)))

summary = lfr.summarise(lfr.LexFrame("gpt2").attribute_many(prompts, method="direct", heads=True))
summary.plot().savefig("indirect_object_heads.png")
rich.print(summary)
