"""Clusters that cannot be used. The servers are on loopback, and answer as told."""

import http.server
import json
import socket
import threading

import pytest


def kubeconfig(folder, name, server):
    config = {
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name}}],
        "clusters": [{"name": name, "cluster": {"server": server}}],
    }
    (folder / name).write_text(json.dumps(config))
    return str(folder / name)


@pytest.fixture
def closed():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


def test_without_a_cluster_the_remedy_is_one_sentence(rankwise, tmp_path, closed):
    (tmp_path / "broken").write_text("- [")
    (tmp_path / "list").write_text("- a")
    good = kubeconfig(tmp_path, "good", closed)
    for flags, words in {
        (): "no cluster is chosen",
        ("--kubeconfig", "absent"): "absent is missing or empty",
        ("--kubeconfig", "broken"): "cannot use broken",
        ("--kubeconfig", "list"): "cannot use list",
        ("--kubeconfig", good, "--context", "other"): "has no context other",
        ("--kubeconfig", good, "-n", "../x"): "is no namespace's name",
        ("--kubeconfig", good): f"cannot reach the cluster at {closed}",
    }.items():
        [line] = rankwise("list", *flags, code=2).stderr.splitlines()
        assert words in line


def test_of_two_kubeconfigs_the_first_chooses_the_context(rankwise, tmp_path, closed, monkeypatch):
    files = (kubeconfig(tmp_path, name, f"{closed}/{name}") for name in ("first", "second"))
    monkeypatch.setenv("KUBECONFIG", ":".join(files))
    assert f"{closed}/first" in rankwise("list", code=2).stderr
    assert f"{closed}/second" in rankwise("--context=second", "list", code=2).stderr


@pytest.mark.parametrize("status", [403, 404])
def test_a_missing_crd_is_told_from_a_missing_job_or_right(rankwise, tmp_path, status):
    class Bare(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status if "trainingjobs" in self.path else 404)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Bare) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        config = kubeconfig(tmp_path, "bare", f"http://127.0.0.1:{server.server_port}")
        [line] = rankwise("why", "job", "--kubeconfig", config, code=2).stderr.splitlines()
        assert "has no TrainingJob CRD; ask its admin" in line
        assert "problem: the cluster" in rankwise("doctor", "--kubeconfig", config, code=1).stdout
        server.shutdown()
