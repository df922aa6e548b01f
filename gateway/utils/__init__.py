"""Helpers that know nothing of models: concurrency and validation."""
