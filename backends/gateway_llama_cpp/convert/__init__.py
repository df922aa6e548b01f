"""Converts a Llama-family or BERT safetensors checkpoint to GGUF, without torch."""
