"""CPU kernels: a quantised matrix product, and attention. They know nothing of any engine.

A kernel is Python that runs once, to describe its work to LLVM (`tracing`). It is then compiled for
this processor (`isa`, `jit`), and called on the engine's own threads, without the GIL (`calls`).
"""
