"""Which interface a rank is pointed at, in a network namespace with several."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# The two ends of a veth pair stand in for a pod's own interface and its RDMA interface.
NETWORK = """
ip link set lo up
ip link add ib0 type veth peer name eth1
ip address add 192.168.9.1/24 dev ib0
ip address add 10.1.0.5/24 dev eth1
ip link set ib0 up
ip link set eth1 up
"""
SHOW = 'echo "$MASTER_ADDR $GLOO_SOCKET_IFNAME $NCCL_SOCKET_IFNAME ${NCCL_SOCKET_FAMILY-any}"'


@pytest.fixture
def job_at(local, lacking):
    """Runs a job of two nodes in a new network namespace, with node 0 at the given address."""
    unshare = ["unshare", "--net", "--map-root-user"]
    lacking([program for program in ("ip", "unshare") if not shutil.which(program)])
    lacking(["the right to make namespaces"] * subprocess.call([*unshare, "true"]))

    def run(host, more="", **env):
        script = f'{NETWORK}{more}\n"$@" & NODE_RANK=1 "$@"; wait $!'
        worker = [sys.executable, "-m", "rankwise", "sh", "-c", SHOW]
        env |= {"NNODES": "2", "NODE_RANK": "0", "MASTER_ADDR": host, "RANKWISE_TOKEN": "secret"}
        return local.spawn(*unshare, "sh", "-ec", script, "sh", *worker, **env).finish()

    return run


def test_ranks_use_the_interface_that_holds_their_address(job_at):
    assert job_at("10.1.0.5").said("10.1.0.5 eth1 =eth1 any") == [0, 1]


def test_the_users_interface_wins(job_at):
    assert job_at("10.1.0.5", NCCL_SOCKET_IFNAME="^lo").said(r"10.1.0.5 eth1 \^lo any") == [0, 1]


def test_an_ipv6_address_has_no_brackets(job_at):
    if not Path("/proc/net/if_inet6").exists():
        pytest.skip("this kernel has no IPv6")
    run = job_at("[fd00::5]", more="ip address add fd00::5/64 dev eth1 nodad")
    assert run.said("fd00::5 eth1 =eth1 AF_INET6") == [0, 1]
