"""What callers give: prompts, tokens, edits, corpora and files of them."""
