"""Nothing that users of a release can rely on has disappeared."""

import pytest

from tests.release.pin import PINNED, ROOT, run_on

# On one pytest worker, so that the interface is listed once.
pytestmark = pytest.mark.xdist_group("release")

PROMISED = {
    fact for path in PINNED.glob("*/interface.txt") for fact in path.read_text().splitlines()
}


@pytest.fixture(scope="module")
def offered():
    return set(run_on(ROOT, "interface", ROOT).splitlines())


def test_each_area_is_pinned(offered):
    assert {fact.split()[0] for fact in offered} == {fact.split()[0] for fact in PROMISED}


@pytest.mark.parametrize("area", sorted({fact.split()[0] for fact in PROMISED}))
def test_what_was_released_is_still_there(offered, area):
    missing = sorted(fact for fact in PROMISED - offered if fact.split()[0] == area)
    assert not missing, "users rely on these, so bring them back:\n" + "\n".join(missing)
