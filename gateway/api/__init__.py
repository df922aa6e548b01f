"""The HTTP dialects."""
