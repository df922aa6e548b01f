"""Keeps the state of prompts that have left a KV cache: in memory, and then on disk."""
