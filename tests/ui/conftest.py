import os
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.async_api import async_playwright, expect

from support.project import TEST_WAIT_SECONDS

_NAMES = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture
def chromium():
    if found := next(filter(None, map(shutil.which, _NAMES)), None):
        return found
    stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return stop(f"the web UI's tests need one of {', '.join(_NAMES)} on PATH")


@pytest.fixture
async def page(chromium, temporal, project):
    """A browser tab that can reach nothing but this machine."""
    project.configure(ui_url=temporal.ui_url)
    expect.set_options(timeout=TEST_WAIT_SECONDS * 1_000)
    offline = f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {urlsplit(temporal.ui_url).hostname}"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", offline])
        tab = await browser.new_page(viewport={"width": 1280, "height": 1000}, reduced_motion="reduce")
        tab.set_default_timeout(TEST_WAIT_SECONDS * 1_000)
        yield tab
        await browser.close()
