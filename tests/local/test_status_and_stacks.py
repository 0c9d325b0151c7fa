"""What `status` and `stacks` ask of real agents and ranks."""

import asyncio
import contextlib
import socket

from rankwise.coordinator.queries import MAX_POINTS, TrendRecorder
from rankwise.protocol import channel
from rankwise.protocol.messages import Observe
from rankwise.protocol.progress import MAX_METRICS, Progress
from rankwise.protocol.queries import NodeView, Query
from rankwise_cli.client.coordinator import collect_answers, converse
from tests.support import jobs
from tests.support.local import coordinator_of
from tests.support.waiting import until


def ask(local, run, query):
    """Sends a query to the coordinator of a local run, and returns the answer's messages."""
    port, token = coordinator_of(local, run)
    connection = socket.create_connection(("127.0.0.1", port))
    return asyncio.run(converse(connection, token, lambda channel: collect_answers(channel, query)))


def test_the_message_names_what_a_command_runs_instead_of_starting_its_ranks(local):
    script = """
        echo up
        if [ $NODE_RANK = 1 ]; then python download.py --token secret; fi
        RANK=0 LOCAL_RANK=0 python download.py
    """
    files = {"download.py": "import time\ntime.sleep(600)"}
    job = jobs.manifest(nodes=2, launch="PerNode", command=["sh", "-c", script], files=files)
    run = local.start(job).logs("] up", times=2)
    port, token = coordinator_of(local, run)

    async def message():
        connection, _ = await channel.dial("127.0.0.1", port, token)
        with contextlib.closing(connection):
            connection.send(Observe())
            return (await connection.receive()).message

    expected = (
        "attempt 0 is running on 2 nodes; no step yet: rank 0 busy at download.py:2; "
        "rank 1 not yet seen to start, while the command runs download.py"
    )
    until(lambda: asyncio.run(message()) == expected, 60, lambda: asyncio.run(message()))


def test_stacks_cover_ranks_that_cannot_answer_and_harm_none(local):
    source = """
        import ctypes
        print("up")
        if RANK == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        while RANK == 2:
            ctypes.PyDLL(None).sleep(600)
        while RANK != 3:
            time.sleep(0.01)
    """
    manifest = jobs.script(source, nodes=2, procsPerNode=3)
    # At one path for both nodes, as in pods.
    (local.folder / "train.py").write_text(manifest["spec"].pop("files")["train.py"])
    run = local.start(manifest).wait_for("up", 6)

    def stacks():
        found = ask(local, run, Query(wants_stacks=True))
        return [(stack.ranks, stack.activity) for stack in found]

    wanted = [((1,), "Stopped"), ((2,), "HoldsGil"), ((3,), "Exited"), ((0, 4, 5), "Busy")]
    until(lambda: stacks() == wanted, 60, lambda: str(stacks()))
    assert "failed" not in run.output


def test_a_rank_that_waits_inside_backward_is_shown_as_waiting(local):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        loss = model(torch.ones(1)).sum()
        print("up")
        time.sleep(600 * RANK)
        loss.backward()
    """
    run = local.start(jobs.script(source, nodes=2)).wait_for("up", 2)

    def seen():
        stacks = [
            (stack.ranks, stack.activity) for stack in ask(local, run, Query(wants_stacks=True))
        ]
        return stacks, [
            view.activities for view in ask(local, run, Query()) if type(view) is NodeView
        ]

    wanted = [((1,), "Busy"), ((0,), "Calling")], [("Calling",), ("Busy",)]
    until(lambda: seen() == wanted, 60, lambda: str(seen()))


def test_a_long_jobs_trend_fits_in_a_message_and_keeps_its_start():
    recorder = TrendRecorder()
    for second in range(20_000):
        metrics = {f"{index:40}": -1e-100 * second / 7 for index in range(MAX_METRICS)}
        recorder.record(Progress(second, float(second), 1.0, metrics), second)
    rates = recorder.trend().series["steps/s"]
    assert MAX_POINTS / 2 < len(rates) <= MAX_POINTS
    assert rates[0] == 0
    assert rates[-1] > 19_500
    assert len(channel.encode(recorder.trend())) < channel.MESSAGE_LIMIT
