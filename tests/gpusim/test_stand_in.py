"""The stand-in itself: PyTorch runs on it, and it blocks where README.md says that NCCL does."""

import json
import os
import re
import select
import subprocess

import pytest

from tests.support.gpus import SOURCE
from tests.support.waiting import until

pytestmark = pytest.mark.nccl

OK, INVALID_USAGE, REMOTE_ERROR = 0, 5, 6
ECC_ERROR, LAUNCH_FAILURE = 214, 719
NO_COLOR = -1
# A call that does not block answers in a millisecond. A busy machine can only hide that it did.
BLOCKED_SECONDS = 0.25


class Rank:
    """A process of bare_rank.py."""

    def __init__(self, env):
        command = ["python", "-S", SOURCE / "bare_rank.py"]
        self.process = subprocess.Popen(
            command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        assert self.call("True")

    def start(self, call):
        self.process.stdin.write(f"{call}\n".encode())
        return self

    def is_blocked(self, seconds=BLOCKED_SECONDS):
        return not select.select([self.process.stdout], [], [], seconds)[0]

    def result(self):
        assert not self.is_blocked(30)
        return json.loads(self.process.stdout.readline())

    def call(self, call):
        return self.start(call).result()

    def kill(self):
        self.process.kill()
        self.process.wait()


def together(ranks, call):
    for rank in ranks:
        rank.start(call)
    return [rank.result() for rank in ranks]


def connected(ranks):
    assert together(ranks, "init() or all_reduce() or synchronize()") == [OK] * len(ranks)
    return ranks


@pytest.fixture
def start(stand_in):
    """Starts a rank on each of these nodes, with RANK as its GPU."""
    started = []

    def start_ranks(*nodes, machines=None, **settings):
        for rank, node in enumerate(nodes):
            place = {"RANK": str(rank), "WORLD_SIZE": str(len(nodes)), "GROUP_RANK": str(node)}
            place["GPUSIM_MACHINE"] = machines[rank] if machines else ""
            started.append(Rank(os.environ | stand_in.env | place | settings))
        return started[-len(nodes) :]

    yield start_ranks
    for rank in started:
        rank.kill()
        rank.process.communicate()


@pytest.fixture
def nccl_version(stand_in):
    [header] = stand_in.venv.glob("lib/*/site-packages/nvidia/nccl/include/nccl.h")
    numbers = re.findall(r"#define NCCL_(?:MAJOR|MINOR|PATCH) (\d+)", header.read_text())
    return tuple(map(int, numbers))


def test_pytorch_runs_on_it(stand_in, local):
    script = SOURCE / "pytorch_checks.py"
    run = local.spawn("python", script, **stand_in.env, GPUSIM_MACHINE="worker-a").finish()
    assert "all checks passed" in run.output
    assert "is not modelled" not in run.output
    stand_in.assert_contexts([(0, 0), (1, 1), (2, 2)])


def test_making_and_splitting_a_communicator_wait_for_every_rank(start):
    first, second = start(0, 1)
    for call in "init()", f"split({NO_COLOR})":
        assert first.start(call).is_blocked()
        assert [second.call(call), first.result()] == [OK, OK]


def test_the_first_collective_blocks_its_caller_since_nccl_2_22(start, nccl_version):
    first, second = start(0, 1)
    together([first, second], "init()")
    first.start("all_reduce()")
    if nccl_version >= (2, 22):
        assert first.is_blocked()
        second.call("all_reduce()")
    assert first.result() == OK


def test_a_later_collective_blocks_only_its_stream(start):
    first, second = connected(start(0, 1))
    assert first.call("all_reduce()") == OK
    assert first.start("synchronize()").is_blocked()
    second.call("all_reduce()")
    assert [first.result(), first.call("data[0]")] == [OK, 6]


def test_only_the_first_send_to_a_peer_blocks_its_caller(start):
    first, second = connected(start(0, 1))
    assert first.start("send(1)").is_blocked()
    assert [second.call("receive(0)"), first.result()] == [OK, OK]
    assert first.call("send(1)") == OK


def test_collectives_keep_their_order_across_streams(start):
    first, second = connected(start(0, 1, GPUSIM_MATMUL_MS="200"))
    first.call("multiply() or all_reduce(1) or all_reduce(2, new_stream())")
    second.call("all_reduce(1) or all_reduce(2)")
    assert together([first, second], "synchronize() or data[0]") == [12, 12]


@pytest.mark.parametrize(("peer_node", "remote_errors"), [(1, "0"), (0, "1")])
def test_a_collective_with_a_dead_peer_waits_until_it_is_aborted(start, peer_node, remote_errors):
    survivor, peer = connected(start(0, peer_node, GPUSIM_REMOTE_ERRORS=remote_errors))
    peer.kill()
    assert survivor.call("all_reduce()") == OK
    assert survivor.call("time.sleep(0.2) or library.cudaStreamQuery(None)") != OK
    assert survivor.call("async_error()") == OK
    assert survivor.call("abort() or synchronize()") == OK


def test_a_dead_peer_behind_a_socket_is_a_remote_error_that_ends_no_wait(start):
    survivor, peer = connected(start(0, 1, GPUSIM_REMOTE_ERRORS="1"))
    peer.kill()
    assert survivor.call("async_error()") == OK
    survivor.call("all_reduce()")
    until(lambda: survivor.call("async_error()") == REMOTE_ERROR)
    assert "Connection closed by remote peer" in survivor.call("last_error()")
    assert survivor.start("synchronize()").is_blocked()


def test_finalize_waits_only_for_the_ranks_own_operations(start):
    first, second = connected(start(0, 0))
    assert first.start("all_reduce() or finalize()").is_blocked()
    second.call("all_reduce()")
    assert first.result() == OK


@pytest.mark.parametrize("dies", [False, True])
def test_destroy_waits_for_the_other_ranks_of_its_node(start, dies):
    first, neighbour, _ = connected(start(0, 0, 1))
    assert first.start("destroy()").is_blocked()
    neighbour.kill() if dies else neighbour.call("destroy()")
    assert first.result() == OK


def test_destroy_waits_for_nobody_where_ranks_share_no_proxy(start):
    first, _ = connected(start(0, 0, GPUSIM_SHARED_PROXIES="0"))
    assert first.call("destroy()") == OK


def test_abort_waits_for_the_node_only_before_nccl_2_23(start, nccl_version):
    first, neighbour = connected(start(0, 0))
    first.start("all_reduce() or abort()")
    if nccl_version < (2, 23):
        assert first.is_blocked()
        neighbour.call("abort()")
    assert first.result() == OK


def test_abort_waits_for_a_stuck_gpu(start, stand_in):
    first, _ = connected(start(0, 1))
    (stand_in.state / "fault-0").write_text("stuck")
    assert first.start("time.sleep(0.06) or all_reduce() or abort()").is_blocked()
    (stand_in.state / "fault-0").unlink()
    assert first.result() == OK


def test_two_ranks_on_one_gpu_get_their_versions_message(start, nccl_version):
    first, second, other = start(0, 0, 1)
    other.start("init()")
    assert together([first, second], "init(0)") == [INVALID_USAGE] * 2
    if nccl_version >= (2, 30, 7):
        assert first.call("last_error()").startswith("Multiple Ranks are using the same GPU")
        assert other.result() == INVALID_USAGE
    else:
        message = "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 10000"
        assert first.call("last_error()") == message
        assert other.is_blocked()


@pytest.mark.parametrize(("fault", "error"), [("lost", LAUNCH_FAILURE), ("ecc", ECC_ERROR)])
def test_machines_have_their_own_gpus_and_faults(start, stand_in, fault, error):
    on_a, on_b = start(0, 1, machines="ab")
    assert together([on_a, on_b], "init(0)") == [OK, OK]
    assert "rank=1 gpu=0 machine=b\n" in (stand_in.state / "contexts").read_text()
    # A file's time is that of the kernel's last tick, which may be before the context was made.
    until(lambda: (stand_in.state / "fault-b-0").write_text(fault) and on_b.call("synchronize()"))
    assert [on_a.call("synchronize()"), on_b.call("synchronize()")] == [OK, error]


def test_nvidia_smi_follows_the_machine(stand_in, local):
    (stand_in.state / "fault-b-0").write_text("lost")
    on_a = local.spawn("nvidia-smi", "-L", **stand_in.env, GPUSIM_MACHINE="a").finish()
    on_b = local.spawn("nvidia-smi", "-L", **stand_in.env, GPUSIM_MACHINE="b").finish(15)
    assert on_b.output.startswith("Unable to determine the device handle for GPU0")
    assert len(set(re.findall(r"UUID: (\S+)\)", on_a.output + on_b.output))) == 7


def test_a_slow_gpu_takes_four_times_as_long_to_multiply(start, stand_in):
    [rank] = start(0, GPUSIM_MATMUL_MS="50")
    assert rank.call("milliseconds(multiply)") >= 50
    (stand_in.state / "fault-0").write_text("slow")
    assert rank.call("milliseconds(multiply)") >= 200


@pytest.mark.parametrize("link", ["1", "gpu-1"])
def test_a_slow_link_makes_a_large_collective_take_five_times_as_long(start, stand_in, link):
    ranks = connected(start(0, 1, GPUSIM_COLLECTIVE_MS="40"))
    call = "milliseconds(lambda: all_reduce(len(data)))"
    assert min(together(ranks, call)) >= 40
    (stand_in.state / f"slow-link-{link}").touch()
    assert min(together(ranks, call)) >= 200


def test_a_nodes_slow_link_does_not_touch_collectives_within_it(start, stand_in):
    (stand_in.state / "slow-link-0").touch()
    ranks = connected(start(0, 0, GPUSIM_COLLECTIVE_MS="100"))
    until(lambda: max(together(ranks, "milliseconds(lambda: all_reduce(len(data)))")) < 500)


@pytest.mark.parametrize(("setting", "network"), [("", "Socket"), ("IB", "IB")])
def test_the_debug_log_names_the_transports(start, tmp_path, setting, network):
    log = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{tmp_path}/%h.%p.log"}
    first, second, _ = connected(start(0, 0, 1, GPUSIM_NETWORK=setting, **log))

    def lines_of(rank):
        host, pid = os.uname().nodename.split(".")[0], rank.process.pid
        text = (tmp_path / f"{host}.{pid}.log").read_text()
        return re.findall(rf"^{host}:{pid}:\d+ \[\d\] NCCL INFO (.*)$", text, re.M)

    assert lines_of(first) == [
        f"Using network {network}",
        f"Channel 00/0 : 2[2] -> 0[0] [receive] via NET/{network}/0",
        "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM",
    ]
    assert lines_of(second)[1:] == [f"Channel 00/0 : 1[1] -> 2[2] [send] via NET/{network}/0"]
