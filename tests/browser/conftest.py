import socket
import threading

import pytest
import uvicorn
from fastapi import FastAPI
from playwright.sync_api import Error, expect, sync_playwright

from benchfleet.settings import Settings
from tests.servers.needs import program, skip_as_broken
from tests.web.site import Site

PATIENCE_MS = 120_000
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser():
    """Not for the session: Playwright's event loop would still be running in other tests."""
    expect.set_options(timeout=PATIENCE_MS)
    chromium = program("chromium")
    with sync_playwright() as playwright:
        try:
            launched = playwright.chromium.launch(executable_path=chromium, args=_OFFLINE)
        except Error as error:
            skip_as_broken("chromium", str(error))
        yield launched


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1400, "height": 900}, locale="en-US") as context:
        context.set_default_timeout(PATIENCE_MS)
        yield context.new_page()


@pytest.fixture
def problems(page):
    """Console errors, dialogues, and requests that would leave the machine."""
    found = []

    def note_request(request):
        if not request.url.startswith(("http://127.0.0.1:", "file:", "data:", "blob:")):
            found.append(request.url)

    page.on(
        "console", lambda line: line.type == "error" and found.append(f"{line.text} {line.location['url']}")
    )
    page.on("pageerror", lambda error: found.append(str(error)))
    page.on("dialog", lambda dialog: (found.append(dialog.message), dialog.dismiss()))
    page.on("request", note_request)
    return found


@pytest.fixture
def site(tmp_path):
    return Site(Settings(tmp_path, tmp_path))


@pytest.fixture
def base_url(site):
    outer = FastAPI()
    outer.mount("/team/airflow/benchfleet", site.client.app)
    server = uvicorn.Server(uvicorn.Config(outer, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        url = f"http://127.0.0.1:{listening.getsockname()[1]}/team/airflow/benchfleet/"
        (thread := threading.Thread(target=server.run, args=([listening],))).start()
        yield url
        server.should_exit = True
        thread.join()
