"""Which of a test's cases `make test` runs."""

import pytest


def long_after(count, cases):
    """Keep the first cases for `make test`, and mark the others as long."""
    quick, long = [*cases][:count], [*cases][count:]
    return [*quick, *(pytest.param(case, marks=pytest.mark.long) for case in long)]
