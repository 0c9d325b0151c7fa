import contextlib

import pytest

from tests.support.http_api import api_server, write_kubeconfig


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    with contextlib.ExitStack() as stack:

        def start(**answers):
            server = stack.enter_context(api_server(**answers))
            file = tmp_path_factory.mktemp("kube") / "config"
            monkeypatch.setenv("KUBECONFIG", write_kubeconfig(file, {"server": server.url}))
            return server

        yield start
