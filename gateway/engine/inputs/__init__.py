"""Checks a generation against a model, and makes a request of it."""
