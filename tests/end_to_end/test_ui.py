"""`samestep ui` in Chromium."""

import shutil
from contextlib import suppress
from urllib.request import urlopen

import pytest

import orchestrator
from tests.end_to_end.processes import SAMESTEP, Command
from tests.support import free_port, missing, write_csv

pytestmark = pytest.mark.slow

HOSTILE = "<img src=x onerror=alert(1)> **$x$**"
# Chromium must ask no server but ours.
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]


def answers(url):
    with suppress(OSError), urlopen(url):
        return True


@pytest.fixture
def page(study, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or missing("needs Chromium")
    rows = [["text", "label"], *[[f"a {n}", "plain"] for n in range(9)], *[["b", HOSTILE]] * 9]
    table = str(write_csv(tmp_path / "table.csv", rows))
    study |= {"name": "study", "output": str(tmp_path / "runs")}
    study["stages"][1] |= {
        "data": {"train": table, "valid": table},
        "tracking": {"register": "tuned"},
    }
    orchestrator.run(study)

    url = f"http://127.0.0.1:{(port := free_port())}"
    with Command([*SAMESTEP, "ui", f"--port={port}"], tmp_path) as ui, sync_playwright() as driver:
        ui.wait_for(lambda: answers(f"{url}/health"))
        browser = driver.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = browser.new_page(viewport={"width": 1500, "height": 950})
        expect.set_options(timeout=60_000)
        page.on("dialog", lambda dialog: pytest.fail(f"a script ran: {dialog.message}"))
        page.goto(url)
        yield page
