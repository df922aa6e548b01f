"""A plugin that reports the time spent within llama.cpp's passes. No tuning of ours can save it."""

import time

import llama_cpp

from gateway import hookimpl


@hookimpl
def gateway_routes(app):
    process, spent = llama_cpp.llama_process, []

    def timed(*arguments):
        began = time.perf_counter()
        code = process(*arguments)
        spent.append(time.perf_counter() - began)
        return code

    llama_cpp.llama_process = timed

    @app.post("/stopwatch")
    async def read_and_reset():
        seconds, spent[:] = sum(spent), []
        return seconds
