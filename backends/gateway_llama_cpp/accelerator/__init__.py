"""Runs a graph's products and attention on `gateway_kernels`, where those are faster.

llama.cpp shows each node to a callback before it computes a graph. Ours turns a node into a custom
operation, which ggml then runs on its own threads. So the graph, the weights and the KV cache stay
llama.cpp's, and no Python runs during a pass, except to decide on a shape that is new.
"""
