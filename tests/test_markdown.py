"""Messages as HTML."""

import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.ui.markdown import GrowingText, render_reply, render_typed

PARTS = ["\n", "\n\n", "a", " ", "- ", "1. ", "> ", "# ", "```", "    ", "*", "|a|b|\n|-|-|", "---", "$", "$$", "x^2"]
MARKUP = ["<img src=x onerror=f()>", "<script>", "![a](http://a.test/p.png)", "[a](javascript:f())", '"', "`", "}",
          "\\text{", "\\href{javascript:f()}{", "\\style{a}{", "&lt;"]  # fmt: skip


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    "text", ["It costs $5 or $10.", "From $5-$10, or US$ 3 and US$ 4", "$20,000 and $30,000", "5$ or 6$"]
)
def test_prices_are_not_formulas(text):
    assert Page(render_reply(text)).text.strip() == text


@pytest.mark.parametrize("text", ["$x^2$", "$$x^2$$", r"\(x^2\)", "\\[\nx^2\n\\]", "For $5, or $10, get $x^2$."])
def test_formulas_are_drawn(text):
    assert re.findall("<msup>.*?</msup>", render_reply(text)) == ["<msup><mi>x</mi><mn>2</mn></msup>"]


@pytest.mark.parametrize("render", [render_reply, render_typed])
@pytest.mark.parametrize("language", ["", "python", "nonsense"])
def test_code_is_unchanged(render, language):
    code = '\n\tprint("a\\n\\\\ $x$ &amp; <b>")  '
    assert Page(render(f"```{language}\n{code}\n```")).text == f"{language}Copy{code}"


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PARTS + MARKUP * 2), max_size=10).map("".join), st.sampled_from(["{}", "${}$"]))
def test_no_text_becomes_markup_that_fetches_or_runs(text, frame):
    for render in (render_reply, render_typed):
        page = Page(render(frame.format(text)))
        assert not page.tags & {"img", "script"}
        for name, value in page.attributes:
            assert not name.startswith(("on", "src"))
            assert name != "href" or not value.startswith("javascript")


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PARTS), max_size=30))
def test_a_growing_reply_ends_as_the_whole_one_looks(parts):
    growing, shown, rest = GrowingText(), "", ""
    for count in range(len(parts) + 1):
        settled, rest = growing.update("".join(parts[:count]))
        shown += settled
    assert shown + rest == render_reply("".join(parts))
