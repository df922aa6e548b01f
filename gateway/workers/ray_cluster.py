"""Joins a cluster, and has a gateway load its models there."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from unittest.mock import patch

from gateway.core import Core
from gateway.errors import SettingError


@contextmanager
def on_ray(gateway: Core, address: str) -> Iterator[None]:
    if not find_spec("ray"):
        raise SettingError(("server", "ray"), "it needs the `ray` extra: pip install '.[ray]'.")
    # Ray reads these when it is imported. The second keeps a cluster of our own on loopback.
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == "local":
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray
    from ray import serve

    from gateway.workers.ray_deployment import deployed, register_front

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        # Even with the dashboard and the statistics off, that process asks the clouds' metadata
        # addresses where it is running. Ray has no setting against it.
        with patch("ray._private.node.Node.start_api_server"):
            ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError) as error:
        raise SettingError(("server", "ray"), f"cannot join the cluster: {error}") from error
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray's would make a clean stop look like a crash.
    try:
        # With no proxy, the only way to a replica is through this gateway and its keys.
        serve.start(proxy_location="Disabled")
        front = register_front()
        settings, otherwise = gateway.settings, gateway.load_model
        gateway.load_model = lambda it: (
            otherwise(it) if "://" in it.settings.source else deployed(settings, it.name, front)
        )
        yield
    finally:
        ray.shutdown()
