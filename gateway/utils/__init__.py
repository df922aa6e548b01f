"""Helpers that know nothing of models: concurrency, logging, sharing and validation."""
