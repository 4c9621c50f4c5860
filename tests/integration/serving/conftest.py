import pytest

from tests.support.fleet import Fleet
from tests.support.service import Service


@pytest.fixture
def node(tmp_path):
    service = Service(tmp_path)
    yield service
    service.stop()


@pytest.fixture
def fleet_of(tmp_path):
    fleets = []

    def make(count):
        fleets.append(Fleet(tmp_path, count))
        return fleets[-1]

    yield make
    for fleet in fleets:
        fleet.stop()
