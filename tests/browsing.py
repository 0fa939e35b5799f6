"""A real browser for the tests of the report's pages, and what they do with it."""

import csv
import io
import shutil

import pytest

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("needs chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def page(browser):
    """A page of a phone's width, which must load with no network and no error."""
    page, problems = browser.new_page(viewport={"width": 375, "height": 700}, offline=True), []
    page.on("pageerror", problems.append)
    page.on("requestfailed", problems.append)
    yield page
    page.close()
    assert problems == []


def downloaded(page, section):
    """Return the rows of a section's download, with each field that is not quoted as a number."""
    with page.expect_download() as download:
        section.locator("button").click()
    text = download.value.path().read_text()
    return list(csv.DictReader(io.StringIO(text), quoting=csv.QUOTE_NONNUMERIC))
