import gc
import logging
from collections import deque

import pytest

from gateway.testing.scripted import ScriptedRunner
from tests.support.soak import PLUGINS, Soak


@pytest.mark.slow
def test_many_clients_with_disconnects_and_faults_get_right_answers_and_leak_nothing(serve, caplog):
    caplog.set_level(logging.CRITICAL, "gateway")  # pytest would keep every record.
    runner = ScriptedRunner(sequences=32, batch_tokens=512, batch_logits=32)
    runner.batches = deque(maxlen=1)
    soak = Soak(serve(runner, extra=PLUGINS), fault_rate=0.02, patience=0.1)
    outcomes, before = soak.run(500, 64), len(gc.get_objects())
    outcomes += soak.run(1500, 64)
    assert len(gc.get_objects()) - before < 500
    assert outcomes["right"] > 1000
    assert min(outcomes["left"], outcomes["fault"]) > 20
