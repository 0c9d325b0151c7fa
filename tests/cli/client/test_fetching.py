from types import SimpleNamespace

import pytest

from rankwise_cli.client import fetching
from rankwise_cli.errors import ClusterError
from tests.support.jobs import UID, stored
from tests.support.waiting import until


def test_each_file_comes_once_and_one_that_differs_is_kept_apart():
    first = {"top": None, "top/a": None, "top/a/same": "1", "top/a/log": "2", "top/odd": "3"}
    second = first | {"top/a/log": "4", "top/a/shard": "5", "top/odd": None, "top/odd/in": "6"}
    assert list(fetching.merge({0: {}, 1: first, 2: second, 3: first})) == [
        (1, False, sorted(first)),
        (2, False, ["top", "top/a", "top/a/shard"]),
        (2, True, ["top", "top/a", "top/a/log", "top/odd", "top/odd/in"]),
    ]


@pytest.mark.parametrize(
    ("path", "name"),
    [("./out/model.pt", "out/model.pt"), ("/tmp/out/", "out"), ("a/../../b", "b"), (".", "job")],
)
def test_a_path_stays_inside_the_current_folder_and_off_the_users_code(path, name):
    assert fetching.local_name(stored(), path) == name


def test_the_wait_is_extended_while_a_copy_lasts_and_only_for_this_job():
    patches, job = [], stored(fetchSeconds=1)
    api = SimpleNamespace(call=lambda _method, _path, patch: patches.append(patch))
    client = SimpleNamespace(api=api, namespace="ns")
    with fetching.keeping_pods(client, job):
        until(lambda: patches and patches[-1]["spec"]["fetchSeconds"] > 1)
    fetching.release(client, job)
    assert patches[-1] == {"metadata": {"uid": UID}, "spec": {"fetchSeconds": None}}


@pytest.fixture
def outage(monkeypatch):
    """A client whose next `requests_left` requests fail, of which a copy is one."""

    def request(*_):
        client.requests_left -= 1
        if client.requests_left >= 0:
            raise ClusterError("cannot reach the cluster")
        return ["copied"]

    client = SimpleNamespace(status=request)
    monkeypatch.setattr(fetching, "_fetch", request)
    monkeypatch.setattr(fetching, "_RETRY_SECONDS", 0.001)
    return client


def test_a_fetch_waits_out_an_outage(outage):
    outage.requests_left = 50
    assert fetching.fetch(outage, stored(fetchSeconds=600), "model.pt", None) == ["copied"]


def test_a_fetch_gives_up_on_an_outage_that_outlasts_the_pods(outage):
    outage.requests_left = 10**9
    with pytest.raises(ClusterError, match="cannot reach"):
        fetching.fetch(outage, stored(fetchSeconds=1), "model.pt", None)
