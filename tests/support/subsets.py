"""Which cases of a large matrix run in CI. `make test-all` runs the others too."""

import pytest


def exhaustive(*values):
    """One case of a parametrised test, which CI leaves out."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def name_of(case):
    return "-".join(map(str, case)) if type(case) is tuple else str(case)


def in_ci(cases, names):
    """Parameters for all the cases. Those without one of these names are marked `exhaustive`.

    A plain tuple holds a value for each of the test's arguments, and hyphens join them in its name.
    """
    named = {name_of(case): case for case in cases}
    assert set(names) <= set(named), f"There are no such cases as {set(names) - set(named)}"
    return [
        pytest.param(
            *(case if type(case) is tuple else [case]),
            id=name,
            marks=() if name in names else pytest.mark.exhaustive,
        )
        for name, case in named.items()
    ]


def in_turns(rows, columns):
    """Each row with one column, taken in turn, so that a few cases cover every row and column."""
    columns = list(columns)
    return [name_of((row, columns[index % len(columns)])) for index, row in enumerate(rows)]
