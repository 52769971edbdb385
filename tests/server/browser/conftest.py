import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

# Chromium contacts its vendor's hosts at startup unless DNS resolution fails.
CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
expect.set_options(timeout=30_000)


# Playwright runs an event loop in this thread, so it must not outlive the package.
@pytest.fixture(scope="package")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if not path:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_ARGUMENTS)


@pytest.fixture(scope="package")
def desktop_context(browser):
    """A window takes a second to open, so a blank tab keeps this one open between tests."""
    context = browser.new_context(reduced_motion="reduce", viewport={"width": 1366, "height": 650})
    context.new_page()
    return context


@pytest.fixture
def page(browser, desktop_context, start_server, request):
    """A tab that fails the test on a script error, a CSP violation or a request to another host."""
    errors, hosts = [], set()
    options = getattr(request, "param", None)
    tab = (
        browser.new_page(reduced_motion="reduce", **options)
        if options
        else desktop_context.new_page()
    )
    with tab:
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on(
            "console", lambda entry: "Security Policy" in entry.text and errors.append(entry.text)
        )
        tab.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        # The first route enables interception asynchronously, so a later one could miss a request.
        tab.route("**/unused", lambda route: route.fallback())
        yield tab
        assert not any(frame.evaluate("window.injected") for frame in tab.frames)
    assert not errors
    assert hosts <= {"127.0.0.1", None}
