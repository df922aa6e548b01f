"""Converts a Llama-family safetensors checkpoint to GGUF, without torch."""
