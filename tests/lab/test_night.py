import pytest

from tests.lab import night

pytestmark = [pytest.mark.agents, pytest.mark.timeout(600)]


def test_the_overnight_guide(tmp_path):
    night.run(tmp_path, more=0)
