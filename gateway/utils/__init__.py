"""Helpers that know nothing of models: concurrency, sharing and validation."""
