"""At which layer does the last position hold a fact's answer? On 24 model-written prompts."""

from dataclasses import replace
from pathlib import Path

import rich

import lexframe_remote as lfr

rows = lfr.read_prompts(Path(__file__).with_name("facts.csv"))
prompts = [replace(row, target=lfr.Answer(row.columns["answer"])) for row in rows]

# Order 1 can fetch the answer from the prefix. Order 0 shows when the state itself holds it.
summary = lfr.summarise(lfr.LexFrame("smollm2").compare_many(prompts))
summary.plot().savefig("where_facts_arrive.png")
rich.print(summary["order0"])
