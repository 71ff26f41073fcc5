import os
import shutil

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
async def tab(chromium):
    """A browser tab that can reach nothing but this machine, also under the name `rebound.test`."""
    expect.set_options(timeout=TEST_WAIT_SECONDS * 1_000)
    offline = "--host-resolver-rules=MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", offline])
        tab = await browser.new_page(viewport={"width": 1280, "height": 1000}, reduced_motion="reduce")
        tab.set_default_timeout(TEST_WAIT_SECONDS * 1_000)
        yield tab
        await browser.close()


@pytest.fixture
def page(temporal, project, tab):
    """A tab for a project on the shared server."""
    project.configure(ui_url=temporal.ui_url)
    return tab
