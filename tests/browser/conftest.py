import pytest

from scripts.harness import chromium
from tests.support.page import App

USUAL = {"viewport": {"width": 1360, "height": 860}, "permissions": ["clipboard-read", "clipboard-write"]}


@pytest.fixture(scope="package")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="package")
def idle_contexts():
    """A new context costs as much as loading the page does, so tests hand theirs on, emptied of all but its cache."""
    return []


@pytest.fixture
def open_app(browser, idle_contexts):
    """Each app has a context to itself. No script may fail, and nothing may be asked of another host."""
    opened = []

    def open_(server, *, in_new_chat=False, **options):
        if idle_contexts and not options:
            context = idle_contexts.pop()
        else:
            context = browser.new_context(**USUAL | options)
            if not options:
                context.new_page()  # keeps its window open between tests
        opened.append((app := App(context.new_page(), server, in_new_chat=in_new_chat), options))
        return app

    yield open_
    for app, options in opened:
        context = app.page.context
        if options:
            context.close()
            continue
        app.page.close()
        context.set_offline(False)
        stored = {"origin": app.server.url, "storageTypes": "cookies,local_storage"}
        context.new_cdp_session(context.pages[0]).send("Storage.clearDataForOrigin", stored)
        idle_contexts.append(context)
    assert [fault for app, _ in opened for fault in app.faults] == []


@pytest.fixture
def chat_with(server, open_app):
    def start(model, **options):
        server.load(model, **options)
        return open_app(server, in_new_chat=True)

    return start
