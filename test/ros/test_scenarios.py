import pytest

from scenarios import SCENARIOS


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(client, scenario):
    scenario(client)
