"""The app in a browser tab, used as a person would."""

from contextlib import contextmanager

from playwright.sync_api import expect

from tests.support.client import wait_until

expect.set_options(timeout=60_000)
EVENTS = "**/gradio_api/run/predict*"


class App:
    def __init__(self, page, server, *, in_new_chat=False):
        self.page, self.server, self.faults = page, server, []
        self.draft, self.notice = page.locator("#draft textarea"), page.locator("#chat-notice")
        self.replies = page.locator("#history article.assistant")
        self.live = page.locator("#live article[data-status=streaming] .body")
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("request", self._watch)
        if in_new_chat:  # and not in the latest, which is another test's
            page.add_init_script("if (location.host) sessionStorage.chat ??= ''")
        page.goto(server.url)
        self.wait_until_ready()

    def wait_until_ready(self):
        expect(self.page.locator("#history .welcome, #history article").first).to_be_attached()
        expect(self.page.locator("html[data-role]")).to_be_attached()  # it has heard the status, and asks for its lists
        self.wait_for_answers()

    def wait_for_answers(self):
        """Until the page has drawn the answer to every event that it has sent."""
        self.page.wait_for_function("Loadstone._lanes.size === 0", polling=20)

    @contextmanager
    def holding_back(self, words):
        """The page's first event that has these words in it reaches the server only when the block ends."""
        held = []

        def hold(route):
            if held or words not in route.request.post_data:
                route.fallback()
            else:
                held.append(route)

        self.page.route(EVENTS, hold)
        yield
        wait_until(lambda: self.page.evaluate("true") and held)  # Playwright hears of requests only while it is called
        held[0].fallback()

    def expect_copied(self, text):
        wait_until(lambda: self.page.evaluate("navigator.clipboard.readText()") == text)

    def send(self, text):
        self.draft.fill(text)
        self.draft.press("Enter")

    def ask(self, text):
        """Sends a message, and returns the finished reply."""
        count = self.replies.count()
        self.send(text)
        expect(self.replies).to_have_count(count + 1)
        return self.replies.last

    def new_chat(self):
        self.page.click("#new-chat")
        self.wait_for_answers()  # the last chat may have been empty too, and the answer fills the settings afresh
        expect(self.page.locator(".welcome")).to_be_visible()

    def menu(self, owner, entry):
        owner.locator("[data-menu]").click()
        self.page.get_by_role("menuitem", name=entry).click()

    def expect_texts(self, texts):
        expect(self.page.locator("#history .body")).to_have_text(texts)

    def upload(self, selector, files):
        listed = [
            {"name": name, "mimeType": "application/octet-stream", "buffer": data} for name, data in files.items()
        ]
        self.page.set_input_files(selector, listed)

    def choose(self, dropdown, option):
        self.page.click(f"{dropdown} input")
        self.page.locator(dropdown).get_by_role("option", name=option, exact=True).click()

    def choose_by_keys(self, dropdown, option):
        box = self.page.locator(f"{dropdown} input")
        box.focus()
        wanted = self.page.locator(dropdown).get_by_role("option", name=option, exact=True).get_attribute("id")
        while (active := box.get_attribute("aria-activedescendant")) != wanted:
            box.press("ArrowDown")
            expect(box).not_to_have_attribute("aria-activedescendant", active or "")
        box.press("Enter")

    def stored_settings(self):
        """Those of the chat that was last written in, as the server holds them."""
        return self.server.http.get("/ui/export").json()["chats"][-1]["settings"]

    def switch_to(self, name):
        self.choose("#model-switcher", name)
        wait_until(lambda: self.server.info()["model_name"] == name, 60)

    def _watch(self, request):
        if not request.url.startswith((self.server.url, "data:", "blob:")):
            self.faults.append(f"It asked for {request.url}")
