import pytest

import fxmem
from fxmem.budgets import format_budget, parse_budget

READ = {
    8 * 10**9: [
        "8GB",
        "8G",
        "8 gb",
        " 8\u00a0GB ",
        8e9,
        8 * 10**9,
        "8e9",
        "8,000,000,000",
        "8_000 MB",
        "8.GB",
    ],
    8 * 2**30: ["8GiB", "8 gib", "8Gi", "8192MiB", "8 192 MiB"],
    75 * 10**8: ["7,5 GB", "7.5GB", "7.500.000.000 bytes"],
    2**29: [".5GiB", "0,500 GiB"],
    600: ["60%", "60 %", "600 B"],
    None: ["min", " MIN "],
}


@pytest.mark.parametrize("expected, text", [(size, text) for size, texts in READ.items() for text in texts])
def test_budgets_are_read_as_people_type_them(expected, text):
    assert parse_budget(text).limit(1000) == expected


@pytest.mark.parametrize(
    "cause, values",
    [
        ("needs a unit", [8, 0.5, "8", "0,5", 24.0]),
        ("ambiguous", ["1,500 MB"]),
        ("above zero", [0, -8e9, "0GB"]),
        (
            "not a size",
            ["", "GB", "8 bananas", "-8GB", "1.2.3GB", "1e999", True, float("nan"), float("inf"), [8]],
        ),
    ],
)
def test_other_budgets_are_refused_with_the_cause(cause, values):
    for value in values:
        with pytest.raises(fxmem.FxmemError, match=cause):
            parse_budget(value)


def test_a_printed_budget_has_a_unit_and_is_enough():
    for power in range(1, 400):
        nbytes = int(1.07**power) + 1
        assert nbytes <= parse_budget(format_budget(nbytes)).nbytes <= 1.001 * nbytes + 1
