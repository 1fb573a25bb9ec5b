"""Options: one declaration, read alike from JSON, a flag, the settings file and a form."""

import json
import math
import random

import pytest
from pydantic import TypeAdapter, ValidationError

from loadstone.cli import read_flags
from loadstone.cli.parser import Parser, add_option_flags, given
from loadstone.errors import LoadstoneError
from loadstone.lab.options import LabOptions
from loadstone.models.loaders.options import ALL_OPTIONS, LoaderOptions, loader_options, resolve_options
from loadstone.options import described_as, options_of, parse_values
from loadstone.training.options import TrainingOptions, parse_options

each_model = pytest.mark.parametrize("model", [LoaderOptions, TrainingOptions, LabOptions])
WORDS = {"gpu_memory": "10 3500MiB", "cpu_memory": "7.5GiB", "percent": "0 50 100 0 100 0"}
ODD = [True, False, -1, 0, 1.0, 2.5, 16.0, 2**64, 10**400, 1e300, math.nan, -math.inf, "8", "on", "AUTO", [], [4], {}]


def good_values(declared, draw):
    def good(option):
        if option.choices:
            return draw.choice(option.choices)
        if option.bounds:
            between = draw.uniform if option.is_fractional else draw.randint
            return draw.choice([*option.bounds, between(*option.bounds)])
        return WORDS.get(option.name) or draw.choice(["a", "two words", "Zoë=1", "-dashed", "12"])

    return {option.name: good(option) for option in declared if draw.random() < 0.5}


@each_model
def test_good_values_are_the_same_from_json_and_from_flags(model):
    declared, draw, parser = options_of(model), random.Random(0), Parser()
    add_option_flags(parser.add_argument, declared)
    for _ in range(50):
        values, words = good_values(declared, draw), []
        for name, value in values.items():
            flag = "--" + name.replace("_", "-")
            words += [flag, *value.split()] if name in WORDS else [f"{flag}={value}"]
        assert parse_values(declared, values, "") == values
        assert parse_values(declared, given(parser.parse_args(words), declared), "") == values
        assert values.items() <= vars(model(**values)).items()


def test_good_values_are_the_same_from_the_settings_file(tmp_path):
    draw = random.Random(1)
    for _ in range(10):
        values = good_values(ALL_OPTIONS, draw)
        (tmp_path / "settings.json").write_text(json.dumps(values))
        flags = read_flags([f"--data-dir={tmp_path}"])
        assert parse_values(ALL_OPTIONS, given(flags, ALL_OPTIONS), "") == values


@each_model
def test_any_value_is_refused_by_name_or_is_what_the_model_makes_of_it(model):
    for option in options_of(model):
        for value in ODD:
            try:
                parsed = option.parse(value)
            except LoadstoneError as error:
                parsed = error
            if isinstance(parsed, LoadstoneError):
                assert str(parsed).startswith(option.name)
                with pytest.raises((ValidationError, LoadstoneError)):
                    model(**{option.name: value})
                continue
            assert parsed == option.parse(parsed) == getattr(model(**{option.name: value}), option.name)
            if option.bounds:
                assert type(value) in (int, float)
                assert type(parsed) is (float if option.is_fractional else int)
                assert option.bounds[0] <= parsed == value <= option.bounds[1]


@each_model
def test_the_defaults_are_valid_and_come_first(model):
    defaults = vars(model())
    assert TypeAdapter(model).validate_json(json.dumps(defaults)) == model()
    assert all(defaults[one.name] in (None, one.choices[0]) for one in options_of(model) if one.choices)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"threads": 1.5}, "threads must be a whole number from 1 to 1,024, not 1.5."),
        ({"lora_scale": "a"}, "lora_scale must be a number from -100 to 100, not 'a'."),
        ({"pin_weight": 1}, "pin_weight must be one of on, off, not 1."),
        ({"thread": None}, "The x loader has no option thread. Its options are threads, lora_scale, pin_weight."),
    ],
)
def test_an_error_says_what_is_wanted(values, message):
    with pytest.raises(LoadstoneError) as raised:
        resolve_options("x", loader_options("threads", "lora_scale", "pin_weight"), {}, values)
    assert str(raised.value) == message


def test_what_is_given_outranks_what_is_inherited():
    inherited = {"threads": 2, "lora": "a", "disk": "on", "ranks": "another loader's"}
    resolved = resolve_options("x", loader_options("threads", "lora", "disk"), inherited, {"lora": None, "disk": False})
    assert resolved == {"threads": 2, "disk": "off"}


def test_training_names_an_option_that_it_lacks():
    with pytest.raises(LoadstoneError, match=r"no option epochs\. Its options are kind, vectors"):
        parse_options({"epochs": 3})


def test_the_schema_gives_bounds_and_choices():
    properties = described_as(ALL_OPTIONS).json_schema["properties"]
    assert {"type": "integer", "minimum": 1, "maximum": 1024}.items() <= properties["threads"].items()
    assert properties["disk"]["enum"] == ["off", "on"]
