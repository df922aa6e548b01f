import gc
import logging

import pytest

from tests.support.server import running
from tests.support.soak import Soak, soak_config


@pytest.mark.slow
def test_many_clients_with_every_mishap_get_right_answers_and_leak_nothing(caplog, monkeypatch):
    caplog.set_level(logging.CRITICAL, "gateway")  # pytest would keep every record.
    monkeypatch.setattr("gateway.workers.isolated.LONGEST_BACKOFF_SECONDS", 0.01)
    model = {"source": "m", "backend": "slow", "options": {"delay": 0}}
    with running(soak_config(model, request_seconds=8)) as client:
        soak = Soak(client, fault_rate=0.02, patience=0.1)
        outcomes = soak.run(500, 64, kills=1)
        objects, holdings = len(gc.get_objects()), soak.holdings()
        outcomes += soak.run(1500, 64, kills=2)
        assert len(gc.get_objects()) - objects < 500
        assert soak.holdings() == holdings
    assert outcomes["right"] > 1000
    assert min(outcomes["left"], outcomes["fault"]) > 20
    assert min(outcomes[name] for name in ("crashed", "restarting", "unread", "oversized")) > 0
