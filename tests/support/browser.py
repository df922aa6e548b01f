"""The system's Chromium, which Playwright drives."""

import os
import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]


@contextmanager
def chromium(*arguments):
    """`CHROMIUM` names the program. With none on the path, it is Playwright's own."""
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    with (
        sync_playwright() as playwright,
        closing(
            playwright.chromium.launch(executable_path=path, args=[*OFFLINE, *arguments])
        ) as browser,
    ):
        yield browser
