"""Turns a runner into a server: continuous batching, chunked prefill and the prefix cache."""
