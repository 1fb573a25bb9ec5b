"""Messages as HTML."""

import random
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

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


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4", "a*b + c*d", "x**2 + y**2", "2**n - 2**m", "(a+b)*(c+d)*(e)", "2*π*r", "5*-3*.5*4", "a[i]*b[j]*c[k]",
        "src/*/tests/*.py", "the __init__ method of __main__.py", "table[i](x) or f[0](1)",
    ],
)  # fmt: skip
def test_arithmetic_and_bare_code_lose_no_character(text):
    assert Page(render_reply(text)).text.strip() == text
    assert render_reply(f"**So {text} it is**") == f"<p><strong>So {text} it is</strong></p>\n"


@pytest.mark.parametrize(
    "text",
    ["*a* **b** ***c*** _d_ __e f__", "the *n*th", "**N**ASA", "habl**amos**.", "**Note:**this",
     "这是**重点**和*斜体*啊", "**1**st", "*two words*[1]", "**a**/**b**", "*1*은", "(*a*)"],
)  # fmt: skip
def test_emphasis_is_as_commonmark_has_it(text):
    assert render_reply(text) == MarkdownIt().render(text)


def cells(text):
    rows = re.findall("<tr>(.*?)</tr>", render_reply(text), re.DOTALL)
    formula = re.compile('<span class="formula inline" title="(.*?)">.*?</span>')
    return [[Page(formula.sub(r"$\1$", c)).text for c in re.findall("<t[hd]>(.*?)</t[hd]>", row)] for row in rows]


@pytest.mark.parametrize("prefix", ["", "> "])
@pytest.mark.parametrize(
    ("row", "shown"),
    [
        ("| $|x|$ | size |", ["$|x|$", "size"]),
        ("|$P(A | B)$|`a || b`|", ["$P(A | B)$", "a || b"]),
        ("| |x| | P(A|B) |", ["|x|", "P(A|B)"]),
        ("|US$|CA$|", ["US$", "CA$"]),
        ("a \\| b | c", ["a | b", "c"]),
        ("| one | two | three |", ["one", "two | three"]),
    ],
)
def test_a_table_loses_no_cell(row, shown, prefix):
    assert cells("\n".join(prefix + line for line in (row, "|---|---|", row))) == [shown, shown]


def test_no_word_of_a_table_is_lost_and_code_keeps_its_bars():
    chance = random.Random(0)
    for _ in range(300):
        words = [f"w{number}w" for number in range(chance.randint(1, 8))]
        row = "".join(chance.choice(["|", " | ", " `", "` ", "||", " ", "\\|"]) + word for word in words)
        table = f"|a|b|\n|-|-|\n{row.strip()}"
        assert re.findall(r"w\dw", Page(render_reply(table)).text) == words
        assert Page(render_reply(f"```\n{table}\n```")).text == f"Copy{table}"


def test_a_lists_own_numbers_a_percent_sign_and_a_fences_first_line_are_shown():
    assert re.findall('value="(.*?)"', render_reply("1990. a\n2005. b")) == ["1990", "2005"]
    assert "value" not in render_reply("1. a\n1. b")
    assert Page(render_reply("$x = 50% + y$")).text.strip() == "x=50%+y"
    assert "print(1)" in render_reply("```python print(1)\n```")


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
