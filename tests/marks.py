"""Marks that leave some cases of a test to `make test-long`."""

import pytest

# For a test that runs a file of tests in a process of its own, and hands it these marks to select.
QUICK_AND_LONG = pytest.mark.parametrize("marks", ["not long", pytest.param("long", marks=pytest.mark.long)])


def long(*values):
    """One case of a parametrized test, which `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.long)


def long_except(cases, *quick):
    """The `cases` of a test with one parameter, of which `make test` runs only the `quick` ones."""
    assert set(quick) <= set(cases)
    return [case if case in quick else long(case) for case in cases]
