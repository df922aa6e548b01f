"""The Python API: the generation path in this process, with no server and no event loop."""
