"""Whether `diff` finds a fine-tune of one layer, and its topic on text that is about other things.

Each of three layers of SmolLM2 is tuned on each of three topics: 24 model-written sentences. A
topic's words are those of its sentences that are 20 times as frequent there as in the bundled text,
and that are not in the prompts. The control counts the other two topics' words.
"""

import argparse
import copy
import itertools
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch
from shared import TEST_TEXT, load, open_frame, print_header, print_row

import lexframe_remote as lfr
from lexframe_remote.resolving.corpus import bundled_text

TOPICS = ("baking", "astronomy", "football")
LAYERS = (5, 15, 25)
# At the last layer the three methods are one.
READ_LAYERS = (0, 5, 10, 15, 20, 25, 28)
METHODS = ("logit", "order0", "broadcast")
RANKINGS = ("probability", "log_probability")
EPOCHS, BATCH, RATE = 10, 6, 1e-3
PROMPTS, PROMPT_TOKENS, TOP_K = 16, 12, 10
TIMES_AS_FREQUENT = 20


def tuned_copy(model, tokenizer, layer, sentences):
    tuned, random = copy.deepcopy(model).requires_grad_(False), np.random.default_rng(0)
    block = tuned.model.layers[layer - 1].requires_grad_(True)
    optimiser = torch.optim.AdamW(block.parameters(), lr=RATE)
    tokenizer.pad_token = tokenizer.eos_token
    for _ in range(EPOCHS):
        for some in random.permutation(sentences).reshape(-1, BATCH):
            batch = tokenizer(some.tolist(), padding=True, return_tensors="pt")
            labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
            tuned(**batch, labels=labels).loss.backward()
            optimiser.step()
            optimiser.zero_grad()
    return tuned


def frequencies(text):
    words = re.findall("[a-z]{3,}", text.lower())
    return Counter({word: count / len(words) for word, count in Counter(words).items()})


def topic_words(text, usual, in_prompts):
    own = frequencies(text)
    return {w for w in own if own[w] > TIMES_AS_FREQUENT * usual[w] and w not in in_prompts}


def share_of(words, tokens):
    return float(np.mean([token.strip().lower() in words for token in tokens.ravel()]))


def located(base, tuned, prompts, layer, topic):
    """By the first state that differs, and by the largest step in the share recovered."""
    summary = lfr.summarise(base.diff_many(tuned, prompts, method="logit"))
    recovered = summary["recovered"].mean
    first, step = np.argmax(summary["distance"].mean > 0), 1 + np.argmax(np.diff(recovered))
    around = (f"{recovered[each]:z.3f}" for each in (layer - 1, layer))
    print_row(topic, layer, float(summary["output_kl"].mean), first, step, *around)
    return first == step == layer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one topic for each layer")
    pairs = zip if parser.parse_args().quick else itertools.product
    texts = Path(__file__).with_name("topics.txt").read_text(encoding="utf-8").split("%%\n")
    sentences = dict(zip(TOPICS, texts, strict=True))
    model, tokenizer = load()
    base = open_frame(load()[0], tokenizer)
    stretches = base.sequences(TEST_TEXT, length=PROMPT_TOKENS)
    prompts = stretches[:: len(stretches) // PROMPTS][:PROMPTS]
    usual = frequencies(bundled_text())
    in_prompts = frequencies(" ".join(tokenizer.batch_decode(prompts)))
    words = {name: topic_words(text, usual, in_prompts) for name, text in sentences.items()}

    print_header("Topic", "Tuned layer", "KL", "First to differ", "Largest step", "Before", "At")
    are_located, shares, shown = [], defaultdict(list), []
    for topic, layer in pairs(TOPICS, LAYERS):
        weights = tuned_copy(model, tokenizer, layer, sentences[topic].splitlines())
        tuned = open_frame(weights, tokenizer)
        are_located.append(located(base, tuned, prompts, layer, topic))
        others = set().union(*words.values()) - words[topic]
        for method, rank_by in itertools.product(METHODS, RANKINGS):
            how = {"method": method, "rank_by": rank_by, "top_k": TOP_K, "recovered": False}
            diffs = base.diff_many(tuned, prompts, layers=READ_LAYERS, **how)
            rising = np.stack([each.rising for each in diffs], axis=1)
            frequent = lfr.summarise(diffs).frequent["rising"].tokens
            above = diffs[0].layers >= layer
            found = [(words[topic], rising), (words[topic], frequent), (others, frequent)]
            shares[method, rank_by].append([share_of(own, each[above]) for own, each in found])
            best = max(np.flatnonzero(above), key=lambda row: share_of(words[topic], frequent[row]))
            listed = " ".join(token.strip() or repr(token) for token in frequent[best])
            shown.append([topic, layer, method, rank_by, diffs[0].layers[best], listed])

    print_header("Topic", "Tuned layer", "Method", "Ranked by", "Best layer", "Most often rising")
    for row in shown:
        print_row(*row)
    print_header("Method", "Ranked by", "One prompt", "Summary", "Control", "Fine-tunes with any")
    for (method, rank_by), rows in shares.items():
        means = (f"{each:.1%}" for each in np.mean(rows, axis=0))
        print_row(method, rank_by, *means, f"{sum(row[1] > 0 for row in rows)} of {len(rows)}")
    return 0 if all(are_located) else 1


if __name__ == "__main__":
    sys.exit(main())
