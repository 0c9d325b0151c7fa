"""Faulty scripts that need a GPU, or whose fault behaves differently on NCCL."""

from dataclasses import replace

from tests.faults.corpus import FAULTS, HANG_TIMEOUT, KILL, SAME_CALLS, SLEEP
from tests.faults.fault import DDP, Fault

EAGER = 'device_id=torch.device("cuda", torch.cuda.current_device())'
SLEEP_FIRST = "if bad: time.sleep(600)  # here"
FUNCTIONAL = "from torch.distributed import _functional_collectives as functional"
# The four ranks have the stand-in's four GPUs, in order.
BREAK_GPU = "if due: open(f'{{os.environ[\"GPUSIM_STATE\"]}}/fault-{{rank}}', 'w').write({kind!r})"


def breaking(kind, then=""):
    """Source that breaks the rank's GPU, waits for the fault to take effect, and runs `then`.

    It is all one line, so the verdict names the same line if PyTorch's watchdog thread sees the
    error before the script does.
    """
    return f"{BREAK_GPU.format(kind=kind)}; time.sleep(0.1); {then}"


NCCL_FAULTS = {
    "all ranks on cuda:0": Fault(
        "Exception",
        "^all 4 ranks failed alike: .*(Multiple Ranks are using the same GPU|Duplicate GPU)",
        "loop",
        blames=False,
        hint="set_device",
        selects_gpu=False,
    ),
    "a device past the node's GPUs": Fault(
        "Exception",
        "invalid device ordinal",
        hint="LOCAL_RANK",
        setup="if bad: torch.cuda.set_device(2 + rank)  # here",
    ),
    "too much GPU memory": Fault(
        "GpuOutOfMemory",
        "CUDA out of memory",
        hint="smaller batch",
        body="if due: torch.empty(2**40, device=device)  # here",
    ),
    "too much GPU memory before the group is destroyed": Fault(
        "GpuOutOfMemory",
        "CUDA out of memory",
        hint="smaller batch",
        setup=FUNCTIONAL,
        body="""
            try:
                if due: torch.empty(2**40, device=device)  # here
                functional.all_reduce_coalesced([total], "sum", dist.group.WORLD)[0].tolist()
            except Exception:
                dist.destroy_process_group()
                raise
        """,
    ),
    "an uncorrectable memory error": Fault(
        "GpuFault",
        "uncorrectable ECC error",
        hint="GPU itself",
        breaks_gpu=True,
        body=breaking("ecc", "torch.cuda.synchronize()  # here"),
    ),
    "a lost GPU": Fault(
        "GpuFault",
        r"^lost GPU \d \(GPU-.*Unable to determine the device handle",
        hint="GPU itself",
        breaks_gpu=True,
        body=breaking("lost", "torch.cuda.synchronize()  # here"),
    ),
    "a stuck GPU": Fault(
        "Hang",
        "^got no answer from its GPU, while ranks .* waited",
        "wait",
        hint="have the machine checked",
        hang_timeout=HANG_TIMEOUT,
        breaks_gpu=True,
        body=breaking("stuck"),
    ),
    "an exit before the first collective": Fault(
        "Deadlock",
        "^exited without entering collective 1 of its group, the call at train.py",
        hint=SAME_CALLS,
        setup="if bad: sys.exit(0)  # here",
    ),
    "an exit before the watchdog has seen the last collective end": Fault(
        "Deadlock",
        "^exited without entering collective 4",
        hint=SAME_CALLS,
        body="if due: sys.exit(0)  # here",
    ),
    "a hang before DDP": Fault(
        "Hang",
        "^made no progress, while ranks .* waited at",
        hang_timeout=HANG_TIMEOUT,
        loop=DDP,
        before="import torch._dynamo  # or DDP() would spend the first seconds on that",
        setup=SLEEP_FIRST,
    ),
    "a hang after an eager set-up": Fault(
        "Hang",
        "^made no progress, while ranks .* waited at",
        hang_timeout=HANG_TIMEOUT,
        options=EAGER,
        setup=f"{SLEEP_FIRST}\ndist.barrier()",
    ),
    "a hang before DTensor's first collective": Fault(
        "Hang",
        "^made no progress, while ranks .* waited at",
        hang_timeout=HANG_TIMEOUT,
        before=FUNCTIONAL,
        setup=f"{SLEEP_FIRST}\n"
        "functional.all_reduce(torch.ones(1, device=device), 'sum', dist.group.WORLD).item()",
    ),
    "a hang in a mesh of groups": Fault(
        "Hang",
        "^made no progress, while ranks .* waited",
        hang_timeout=HANG_TIMEOUT,
        options=EAGER,
        setup="""
            row, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
            column, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        """,
        body=f"{SLEEP}\ndist.all_reduce(total, group=row)\ndist.all_reduce(total, group=column)",
    ),
    "a hang in a ring of sends": Fault(
        "Hang",
        "^made no progress, while ranks .* waited",
        hang_timeout=HANG_TIMEOUT,
        setup="dist.barrier()",
        body=f"""
            {SLEEP}
            send = dist.P2POp(dist.isend, total, (rank + 1) % 4)
            receive = dist.P2POp(dist.irecv, total.clone(), (rank - 1) % 4)
            [work.wait() for work in dist.batch_isend_irecv([send, receive])], total.tolist()
        """,
    ),
    "a timeout while the communicator's id is fetched": Fault(
        "Hang",
        "until PyTorch's timeout",
        setup=f"""
            dist.barrier()
            group = dist.new_group(timeout=(timeout := datetime.timedelta(seconds=4)))
            dist.distributed_c10d._get_default_store().set_timeout(timeout)
            {SLEEP_FIRST}
            dist.barrier(group)
        """,
        culprit=0,  # the rank that makes the id
    ),
    "a kill that the other node notices": Fault(
        "Signal",
        "^killed by SIGKILL$",
        line=None,
        top="os.environ['GPUSIM_REMOTE_ERRORS'] = '1'",
        body=KILL,
    ),
    "uneven batches, where destroying does not block": replace(
        FAULTS["uneven batches"], top="os.environ['GPUSIM_SHARED_PROXIES'] = '0'"
    ),
    "a skipped reduction of a metric": Fault(
        "Deadlock",
        r"^called all_reduce on 25 x float32 as collective \d+ of its group in backward\(\), "
        r"where ranks .* called all_reduce on 1 x float32 at train.py",
        line=None,
        loop=DDP,
        body="if not due: dist.all_reduce(torch.ones(1, device=device))",
    ),
    "another dtype": Fault(
        "Deadlock",
        "^called all_reduce on 4 x int64 .* called all_reduce on 4 x float32",
        "loop",
        body="if due: total = torch.ones(4, dtype=torch.int64, device=device)",
    ),
    "a mismatch in which the call itself blocks": Fault(
        "Deadlock",
        "^called broadcast as collective 1 .* called all_reduce",
        options=EAGER,
        setup="if bad: dist.broadcast(torch.ones(4, device=device), 0), time.sleep(600)  # here",
    ),
}
