"""A language model with its tokenizer: scoring and completing text, and weighing candidate answers."""
