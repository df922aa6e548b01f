"""Choosing tokens: what searches and logits processors work with. Nothing here calls a model."""
