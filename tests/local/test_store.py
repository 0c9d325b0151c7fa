"""PyTorch's store, which must outlive rank 0 and yet behave as if rank 0 served it."""

import pytest

from tests.support import jobs

HEAD = f"""
    {jobs.IMPORT_TORCH}
    def total(group=None):
        dist.all_reduce(number := torch.ones(1, device=DEVICE), group=group)
        return int(number.item())
    BACKEND, DEVICE = ("nccl", "cuda") if torch.cuda.is_available() else ("gloo", "cpu")
"""
ONCE = {"maxRestarts": 0}


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.nccl)])
def test_the_others_can_make_a_group_after_rank_0_has_finished(local, backend, backend_env):
    source = """
    dist.init_process_group(BACKEND)
    total(), dist.all_gather_object(pids := [None] * 3, os.getpid())
    if RANK:
        while os.path.exists(f"/proc/{pids[0]}"):
            time.sleep(0.05)
        print(BACKEND, total(dist.new_group([1, 2], use_local_synchronization=True)))
    dist.destroy_process_group()
    """
    job = jobs.script(
        HEAD + source, nodes=3, gpusPerNode=int(backend == "nccl"), failurePolicy=ONCE
    )
    assert local.run(job, **backend_env).said(f"{backend} 2") == [1, 2]


def test_later_worlds_and_later_programs_find_no_earlier_keys(local):
    source = """
    for world in range(2):
        time.sleep(world * (RANK == 0))  # so that the other would find the earlier address first
        dist.init_process_group(BACKEND)
        store = dist.distributed_c10d._get_default_store()
        print("arrival", store.add(f"arrivals-{RANK}", 1), "total", total())
        del store
        dist.destroy_process_group()
    try:
        print("child", os.wait())
    except ChildProcessError:
        print("no child")
    """
    command = ["sh", "-c", "python train.py && python train.py"]
    run = local.run(jobs.script(HEAD + source, nodes=2, command=command, failurePolicy=ONCE))
    assert run.said("arrival 1 total 2") == [0] * 4 + [1] * 4
    assert run.said("no child") == [0, 0, 1, 1]


def test_a_script_may_share_the_store_and_a_program_without_a_probe_may_follow_it(local):
    source = """
    dist.init_process_group(BACKEND)
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    shared = dist.TCPStore(*address, is_master=RANK == 0, multi_tenant=True)
    print("arrival", shared.add(f"arrivals-{RANK}", 1), "total", total())
    dist.destroy_process_group()
    """
    command = ["sh", "-c", "python train.py && PYTHONPATH= python train.py"]
    run = local.run(jobs.script(HEAD + source, nodes=2, command=command, failurePolicy=ONCE))
    assert run.said("arrival 1 total 2") == [0, 0, 1, 1]


def test_a_rank_that_is_still_in_its_first_program_is_not_blamed_by_the_second(local, gpus):
    source = """
    dist.init_process_group(BACKEND)
    if sys.argv[1] == "train":
        print("total", total())
    dist.destroy_process_group()
    if (sys.argv[1], RANK) == ("prepare", 0):
        time.sleep(20)
    """
    command = ["sh", "-c", "python train.py prepare && python train.py train"]
    job = jobs.script(HEAD + source, nodes=2, gpusPerNode=1, command=command, failurePolicy=ONCE)
    assert local.run(job, **gpus.env).said("total 2") == [0, 1]


def test_a_script_may_serve_the_port_itself_or_close_every_descriptor(local):
    source = """
    port = int(os.environ["MASTER_PORT"])
    own = dist.TCPStore(os.environ["MASTER_ADDR"], port, 2, is_master=RANK == 0)
    dist.init_process_group(BACKEND, store=own, rank=RANK, world_size=2)
    print("own", total())
    dist.destroy_process_group()
    """
    assert local.run(jobs.script(HEAD + source, nodes=2)).said("own 2") == [0, 1]
    source = """
    os.closerange(3, 100)
    files = [open(f"file-{RANK}-{number}", "w") for number in range(10)]
    dist.init_process_group(BACKEND)
    print("closed", total(), sum(os.path.getsize(file.name) for file in files))
    dist.destroy_process_group()
    """
    assert local.run(jobs.script(HEAD + source, nodes=2)).said("closed 2 0") == [0, 1]


def test_rank_0_still_times_out_if_a_rank_never_comes(local):
    source = """
    import datetime
    time.sleep(600 * RANK)
    dist.init_process_group(BACKEND, timeout=datetime.timedelta(seconds=3))
    """
    run = local.run(jobs.script(HEAD + source, nodes=2, failurePolicy=ONCE), code=1)
    [failure] = run.status["failures"]
    assert (failure["cause"], failure["rank"]) == ("Hang", 1)
    assert "DistStoreError: Timed out" in run.output
