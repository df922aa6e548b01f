"""That a runner's saved states and checkpoints bring back what a sequence held."""

from gateway.testing.driver import Driver
from gateway.testing.judging import require

LONGEST_WINDOW = 4096


def restored_equals_recomputation(driver: Driver) -> None:
    """a restored sequence equals a recomputation"""
    driver.needs(sequences=3, length=32)
    driver.feed({0: driver.words(12)}, logits=0)
    driver.fork(0, 1)
    driver.feed({0: driver.words(3), 1: driver.words(9)}, logits=0)
    size, saved = driver.runner.state_size(1), driver.save(1)
    found = saved.state.nbytes
    require(found / 2 <= size <= found * 2, f"a state of {found} bytes was said to have {size}")
    driver.feed({1: driver.words(2)})
    driver.clear()
    driver.feed({1: driver.words(5)})
    for sequence in (2, 0):  # A state may be used again, and by any sequence.
        driver.restore(sequence, saved)
        driver.feed({sequence: driver.words(2), 1: driver.words(1)})
    if driver.capacity.can_trim:
        driver.trim(2, 7)
        driver.feed({2: driver.words(2)})


def rolled_back_equals_recomputation(driver: Driver) -> None:
    """a checkpoint rolls back, also after a restore"""
    window = min(driver.capacity.window or 0, LONGEST_WINDOW)
    driver.needs(sequences=3, length=2 * window + 32)
    driver.feed({0: driver.words(window + 6)}, logits=0)
    checkpoint = driver.checkpoint(0)
    driver.feed({0: driver.words(window + 12)}, logits=0)
    driver.fork(0, 1)
    driver.roll_back(1, checkpoint)
    driver.feed({1: driver.words(3), 0: driver.words(1)})
    driver.restore(2, driver.save(0))
    driver.roll_back(2, checkpoint)
    driver.feed({2: driver.words(2), 0: driver.words(1)})


def undone_equals_recomputation(driver: Driver) -> None:
    """the end of a short pass is taken back, also before a fork or a save"""
    most = driver.capacity.undo_tokens
    driver.needs(sequences=3, length=32 + 4 * most**2)
    driver.feed({1: driver.words(5), 0: driver.words(8)}, logits=0)
    for count in range(1, most + 1):
        for goes_on in ("alone", "forked", "saved", "later"):
            driver.feed({0: driver.words(most + 1)})
            del driver.held[0][-count:]
            driver.runner.trim(0, len(driver.held[0]))
            if goes_on == "later":
                driver.feed({1: driver.words(1)})
            elif goes_on == "forked":
                driver.fork(0, 2)
            elif goes_on == "saved" and driver.capacity.can_save:
                driver.restore(2, driver.save(0))
            driver.feed({each: driver.words(1) for each in sorted(driver.held, reverse=True)})
            driver.release(2)
