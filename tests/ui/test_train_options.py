"""Lists of numbers, as people type them into the training form."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadstone.errors import LoadstoneError
from loadstone.options import options_of
from loadstone.training.options import TrainingOptions
from loadstone.ui.train_options import typed_numbers

STEPS, RATE = options_of(TrainingOptions, "steps", "learning_rate")


@pytest.mark.parametrize(
    ("option", "typed", "numbers"),
    [
        (STEPS, "8,16,32", [8, 16, 32]),
        (STEPS, " 1,024, 10,000; 60 ", [1024, 10000, 60]),
        (STEPS, "", []),
        (STEPS, "8 many", [8, "many"]),
        (RATE, "0,01 0,1", [0.01, 0.1]),
        (RATE, "0.01,0.1, 1e-3", [0.01, 0.1, 0.001]),
    ],
)
def test_separators_thousands_and_decimal_commas(option, typed, numbers):
    assert typed_numbers(option, typed) == numbers


@given(st.lists(st.integers(0, 10**6)), st.sampled_from([" ", ", ", ";", "\t"]))
def test_any_list_comes_back(numbers, separator):
    assert typed_numbers(STEPS, separator.join(map(str, numbers))) == numbers


def test_what_could_be_one_number_or_two_is_refused():
    with pytest.raises(LoadstoneError, match="Write 60120, or 60 120"):
        typed_numbers(STEPS, "60,120")
