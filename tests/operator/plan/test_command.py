"""What is made of a job's command before it runs."""

import re

import pytest
from torch.distributed.run import get_args_parser

from rankwise.launchers import torchrun
from rankwise_operator.plan.command import mistake
from rankwise_operator.plan.template import overruled
from tests.support.jobs import ROOT, stored

TITAN = (
    "--nproc_per_node=8 --rdzv_backend c10d --rdzv_endpoint=localhost:0 "
    "--local-ranks-filter 0 --role rank --tee 3"
)


@pytest.mark.parametrize(
    ("command", "each_rank"),
    [
        (f"python3 -m torch.distributed.run {TITAN} -m titan --tee 1", "python3 -m titan --tee 1"),
        ("python -u -X dev -m torch.distributed.run --standalone a.py", "python -u -X dev a.py"),
        ("torchrun --no-python -- ./run ${local_rank}", "./run $(LOCAL_RANK)"),
        ("{folder}/torchrun --nproc 2 -r3 a.py -m", "/opt/conda/bin/python a.py -m"),
    ],
)
def test_torchrun_is_unwrapped(tmp_path, command, each_rank):
    (tmp_path / "torchrun").write_text("#!/opt/conda/bin/python\n")
    (tmp_path / "torchrun").chmod(0o755)
    words = command.replace("{folder}", str(tmp_path)).split()
    assert torchrun.unwrap(words).rank_command({}) == tuple(each_rank.split())


def test_python_exec_names_the_interpreter():
    wrapper = torchrun.unwrap(["torchrun", "a.py"])
    assert wrapper.rank_command({"PYTHON_EXEC": "mine"}) == ("mine", "a.py")


def test_every_flag_of_the_real_torchrun_is_in_the_docs_as_it_is_treated():
    real = {
        flag.dest.replace("_", "-") for flag in get_args_parser()._actions if flag.option_strings
    }
    real |= {"log-line-prefix-template", "print-completion"}  # from 2.14, which tests/nccl has
    assert {*torchrun.HONOURED, *torchrun.IGNORED, *torchrun.REFUSED} == real - {"help"}
    page = (ROOT / "docs" / "launching.md").read_text()
    for treatment in ("Honoured", "Ignored", "Refused"):
        rows = re.findall(rf"^\| (.*) \| {treatment} \|", page, re.M)
        assert {*re.findall("`--([a-z-]+)", str(rows))} == {*getattr(torchrun, treatment.upper())}


@pytest.mark.parametrize(
    ("command", "spec", "cause"),
    [
        ("torchrun --nnodes=4 a.py", {"nodes": 2}, "--nnodes is 4 but nodes is 2"),
        ("torchrun --nnodes=4 a.py", {"nodes": 4, "minNodes": 2}, "write --nnodes=2:4"),
        ("torchrun --nnodes=2:4 a.py", {"nodes": 4, "minNodes": 1}, "2:4 but minNodes is 1"),
        ("torchrun --nproc-per-node=4 a.py", {"procsPerNode": 2}, "4 but procsPerNode is 2"),
        ("torchrun --nproc-per-node=3 a.py", {"gpusPerNode": 2}, "3 but each node has 2 GPUs"),
        ("torchrun --nproc-per-node=many a.py", {}, "whole number"),
        ("torchrun --numa-binding=node a.py", {}, "cannot honour"),
        ("torchrun --fast a.py", {}, "--fast is not a flag"),
        ("torchrun --standalone", {}, "no script"),
        ("accelerate launch a.py", {"nodes": 2}, "set launch: PerNode"),
        ("/usr/bin/deepspeed a.py", {"gpusPerNode": 8}, "set launch: PerNode"),
        ("python -m torch.distributed.launch a.py", {"nodes": 2}, "set launch: PerNode"),
    ],
)
def test_a_command_that_cannot_work_is_named(command, spec, cause):
    assert cause in mistake(stored(command=command.split(), **spec).spec)
    assert mistake(stored(command=command.split(), launch="PerNode", **spec).spec) is None


@pytest.mark.parametrize(
    ("command", "spec", "world"),
    [
        (f"torchrun {TITAN} a.py", {"nodes": 2}, 16),
        ("torchrun --nnodes=1:4 --nproc-per-node=gpu a.py", {"nodes": 2, "gpusPerNode": 4}, 8),
        ("torchrun --nnodes=$(NNODES) --nproc-per-node=$(NPROC_PER_NODE) a.py", {"nodes": 2}, 2),
        ("torchrun --nnodes 2:4 a.py", {"nodes": 4, "minNodes": 2, "spareNodes": 1}, 4),
        ("torchrun --nproc-per-node=cpu a.py", {"procsPerNode": 3}, 3),
        ("python accelerate.py launch", {"nodes": 2}, 2),
    ],
)
def test_the_world_of_a_command_that_can(command, spec, world):
    job = stored(command=command.split(), **spec)
    assert (mistake(job.spec), job.spec.world_size) == (None, world)


def test_ignored_flags_are_named():
    [warning] = overruled(stored(command=f"torchrun {TITAN} a.py".split()))
    assert warning.endswith("ignores --rdzv-backend, --rdzv-endpoint, --tee")


def test_the_size_of_an_edited_job_wins_over_nnodes():
    spec = stored(command=["torchrun", "--nnodes=2", "a.py"], nodes=4, minNodes=3).spec
    assert mistake(spec)
    assert mistake(spec, is_edited=True) is None
