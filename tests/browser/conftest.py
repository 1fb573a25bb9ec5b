import pytest

from scripts.harness import chromium
from tests.support.page import App


@pytest.fixture(scope="package")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def open_app(browser):
    """Every test also checks that no script failed, and that nothing was asked of another host."""
    apps = []

    def open_(server, **options):
        options = {
            "viewport": {"width": 1360, "height": 860},
            "permissions": ["clipboard-read", "clipboard-write"],
        } | options
        apps.append(App(browser.new_page(**options), server))
        return apps[-1]

    yield open_
    for app in apps:
        app.page.context.close()
    assert [fault for app in apps for fault in app.faults] == []


@pytest.fixture
def chat_with(server, open_app):
    def start(model, **options):
        server.load(model, **options)
        app = open_app(server)
        app.new_chat()
        return app

    return start
