"""Decides which requests run, and what goes into each pass."""
