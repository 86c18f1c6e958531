import pytest

from tests.lab import night

pytestmark = [pytest.mark.agents, pytest.mark.timeout(600)]


def test_a_short_night(tmp_path):
    night.run(tmp_path, count=7)
