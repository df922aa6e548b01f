"""For what is found again each time that the disk is read."""

import logging
from functools import lru_cache


@lru_cache(1024)
def warn_once(message: str) -> None:
    logging.getLogger("gateway").warning("%s", message)
