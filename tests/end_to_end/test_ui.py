"""`samestep ui` in Chromium."""

import re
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
        expect.set_options(timeout=30_000)
        page.on("dialog", lambda dialog: pytest.fail(f"a script ran: {dialog.message}"))
        page.goto(re.search(r"Open (http\S+)", ui.stderr)[1])
        yield page


def test_a_study_is_all_there_in_a_browser(page):
    from playwright.sync_api import expect

    def click(role, name):
        page.get_by_role(role, name=name, exact=True).first.click()

    def shows(text):
        expect(page.get_by_text(text).first).to_be_visible()

    def shows_picture(name):
        page.get_by_text(name, exact=True).first.click()
        shows(re.compile(f"Path:.*{name}"))
        picture = page.locator("img[src^='blob:'], img[class*='artifact-image']")
        expect(picture.first).to_be_visible()
        assert picture.first.evaluate("image => image.naturalWidth") > 300

    click("link", "study")
    for child in ("prepare pretrain", "pretrain", "tune/seed=1", "tune/seed=2"):
        expect(page.get_by_role("link", name=child, exact=True)).to_be_visible()
    shows("A study of 3 runs")
    click("tab", "Artifacts")
    shows_picture("results.png")

    click("tab", "Overview")
    click("link", "tune/seed=1")
    click("tab", "Artifacts")
    page.get_by_text("samples.json").first.click()
    shows(HOSTILE)
    assert not page.locator("img[src='x']").count()

    click("tab", "Overview")
    link = page.get_by_role("link", name="study/pretrain", exact=True)  # in its description
    page.goto(link.evaluate("link => link.href"))  # which a click would open in another tab
    expect(page.get_by_role("heading", name="pretrain", exact=True)).to_be_visible()
    for tab, metric in (("Model metrics", "grad_norm"), ("System metrics", "worker_memory")):
        click("tab", tab)
        page.get_by_placeholder("Search metric charts").fill(metric)
        shows(metric)
        expect(page.locator(".js-plotly-plot").first).to_be_visible()
    click("tab", "Artifacts")
    page.get_by_text("data", exact=True).first.click()
    shows_picture("batch.png")
    shows_picture("lengths.png")

    page.goto(page.url.partition("#")[0] + "#/models")
    page.get_by_role("dialog").get_by_role("button", name="Close").click()  # MLflow's own news
    click("link", "tuned")
    click("link", "Version 1")
    shows(re.compile("tune/seed=[12]"))
    shows("Outputs (2)")
