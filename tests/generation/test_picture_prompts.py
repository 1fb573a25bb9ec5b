"""Pictures in templates of each kind."""

from contextlib import closing

import pytest

from loadstone.engine.tokenizers.base import TokenizerInfo
from loadstone.generation.learning.chat_format import learn
from loadstone.generation.picture_prompts import label_of, with_labels
from loadstone.generation.sandbox import TemplateSandbox
from loadstone.generation.templates import Template, without_marks
from loadstone.message import Image, Message, Text
from loadstone.settings import Limits

PARTS = "{% for p in m.content %}{{ '<s><image></s>' if p.type == 'image' else p.text }}{% endfor %}"
PICTURES_FIRST = (
    "{% for p in m.content if p.type == 'image' %}<image>\n{% endfor %}"
    "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}"
)
ONE, TWO = Image(b"1"), Image(b"2")


@pytest.fixture(scope="module")
def sandbox():
    with closing(TemplateSandbox(Limits())) as running:
        yield running


@pytest.mark.parametrize(
    ("content", "mark", "wanted"),
    [
        ("{{ m.content }}", "", "system: Look.|user: a{0}b{1}|"),
        (
            f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{PARTS}{{% endif %}}",
            "<s><image></s>",
            "system: Look.|user: a{0}b{1}|",
        ),
        (PARTS, "<s><image></s>", "system: Look.|user: a{0}b{1}|"),  # it would drop a content that is no list
        (PICTURES_FIRST, "<image>", "system: Look.|user: {0}\n{1}\nab|"),
    ],
)
def test_each_picture_stands_where_the_template_puts_it(sandbox, content, mark, wanted):
    source = f"{{% for m in messages %}}{{{{ m.role }}}}: {content}|{{% endfor %}}"
    controls = {"<image>": 1, "<s>": 2, "</s>": 3}
    chat = learn(Template(sandbox, TokenizerInfo(controls, {}, frozenset(), None, False, source)))
    assert chat.template.conventions.picture_mark == mark

    def rendered(first):
        messages = [Message("system", "Look."), Message("user", parts=[Text(first), ONE, Text("b"), TWO])]
        return chat.template.prompt(without_marks([*map(with_labels, messages)], chat.marks), {})

    assert rendered("a") == wanted.format(label_of(ONE), label_of(TWO))
    assert rendered("<s><image></s>").count("[picture") == 2
