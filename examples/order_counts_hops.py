"""Read GPT-2 from its embedding at each order. A behaviour appears at the order that it needs."""

import random

from matplotlib.figure import Figure

import lexframe_remote as lfr

METHODS = ["order0", "order1", "order2", "order3", "order4", "native"]
NAMES = ["Mary", "John", "Alice", "Tom", "Emma", "Paul", "Kate", "James", "Anna", "Peter"]
# Model-written, after the task of Wang et al. (2022).
TEMPLATES = [
    "When {} and {} reached the station, {} handed a ticket to",
    "After {} and {} finished lunch, {} passed the bill to",
    "While {} and {} were painting the fence, {} gave a brush to",
    "Then {} and {} went to the library, and {} gave a book to",
    "The day {} and {} met at the market, {} sold a lamp to",
]


def induction(frame, draw):
    """Random tokens, and then the same again but for the last, which is the answer."""
    ids = draw.sample(range(len(frame.tokenizer) // 50, len(frame.tokenizer) // 2), 12)
    return lfr.Prompt(ids + ids[:-1], target=ids[-1])


def indirect_object(frame, draw):
    receiver, giver = draw.sample(NAMES, 2)
    text = draw.choice(TEMPLATES).format(*draw.sample([receiver, giver], 2), giver)
    return lfr.Prompt(text, target=lfr.Contrast(lfr.Answer(receiver), lfr.Answer(giver)))


def main(count=200):
    frame, draw = lfr.LexFrame("gpt2"), random.Random(0)
    figure = Figure(figsize=(8, 2.9), dpi=150, layout="constrained")
    tasks = [
        (induction, "tracked_probability", "Induction", "probability of the repeated token"),
        (indirect_object, "difference", "Indirect object", "logit difference"),
    ]
    for axes, (task, measure, title, label) in zip(figure.subplots(1, 2), tasks, strict=True):
        prompts = [task(frame, draw) for _ in range(count)]
        summary = lfr.summarise(frame.compare_many(prompts, methods=METHODS, layers=[0]))
        for place, method in enumerate(METHODS):
            found = summary[method][measure]
            mean, low, high = found.mean.item(), found.low.item(), found.high.item()
            colour = "#999999" if method == "native" else "#0072B2"
            axes.bar(place, mean, yerr=[[mean - low], [high - mean]], color=colour, capsize=3)
            print(f"{title}, {method}: {mean:.2f} [{low:.2f}, {high:.2f}]")
        axes.set_xticks(range(len(METHODS)), [*"01234", "the model"])
        axes.set(title=title, xlabel="order, read from the embedding", ylabel=label)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig("orders.png")


if __name__ == "__main__":
    main()
