"""Whisper, as a runner whose prompts begin with a sound."""
