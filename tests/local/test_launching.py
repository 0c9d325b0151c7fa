"""The ways in which real projects start."""

import pytest

from rankwise.protocol.config import Variable
from tests.support import jobs, nvidia

HELLO = "import os, sys; print('hello', os.environ['RANK'], *sys.argv[1:])"
FILES = {
    "package/__main__.py": HELLO,
    "console-script": f"#!/usr/bin/env python\n{HELLO}",
    "wrapper.sh": 'set -e; cd "$(dirname "$0")"; python -m package "$@"; true',
}


@pytest.mark.parametrize(
    "command",
    ["python -m package", "./console-script", "sh wrapper.sh", "torchrun --standalone -m package"],
)
def test_each_kind_of_command_runs_once_for_each_rank(local, command):
    words = [*command.split(), "$(RANK)/$(WORLD_SIZE)"]
    run = local.run(jobs.manifest(nodes=2, procsPerNode=2, command=words, files=FILES))
    assert [run.said(f"hello {rank} {rank}/4") for rank in range(4)] == [[0], [1], [2], [3]]


@pytest.mark.parametrize("path", ["venv/torchrun", "$(RANKWISE_FILES)/venv/torchrun"])
def test_torchrun_is_found_from_the_working_folder(local, path):
    files = {**FILES, "venv/torchrun": "#!/usr/bin/env python\nexit(9)"}
    command = [path, "--nproc-per-node=2", "--run-path", "package/__main__.py"]
    assert local.run(jobs.manifest(command=command, files=files)).said(r"hello \d") == [0, 1]


def test_a_flag_that_a_variable_fills_in_must_agree_with_the_spec_too(local):
    job = jobs.script("pass", command=["torchrun", "--nproc-per-node=$(N)", "train.py"])
    assert "is 4 but procsPerNode is 1" in local.run(job, code=1, N="4").status["message"]


def test_the_rank_filter_hides_output_until_it_explains_a_failure(local):
    source = """
        print("chatter", ATTEMPT)
        if (ATTEMPT, RANK) == (0, 1):
            sys.exit("the reason")
    """
    command = ["torchrun", "--nproc-per-node=2", "--local-ranks-filter=0", "train.py"]
    run = local.run(jobs.script(source, nodes=2, command=command))
    assert run.said("chatter 1") == [0, 2]
    assert "[rank 1] the reason" in run.output


def test_a_launcher_hidden_in_a_shell_script_is_refused_with_the_fix(local):
    files = {**FILES, "run.sh": "torchrun --nnodes=1 --standalone -m package"}
    run = local.run(jobs.manifest(procsPerNode=2, command=["sh", "run.sh"], files=files), code=1)
    [failure] = run.status["failures"]
    assert (failure["cause"], "set launch: PerNode" in failure["message"]) == ("Setup", True)


def test_a_per_node_command_gets_its_place_and_a_free_port_but_no_rank(local):
    source = """if True:
        import os, socket
        env = os.environ
        if env["PET_NODE_RANK"] == "0":
            socket.socket().bind(("", int(env["PET_MASTER_PORT"])))
        print(env["PET_NNODES"], env["PET_NPROC_PER_NODE"], env["PET_NODE_RANK"], "RANK" in env)
        assert env["PET_LOCAL_ADDR"] == "127.0.0.1" and env["PET_RDZV_ID"]
    """
    job = jobs.manifest(nodes=2, procsPerNode=3, launch="PerNode", command=["python", "-c", source])
    lines = local.run(job).output.splitlines()
    assert {"[node 0] 2 3 0 False", "[node 1] 2 3 1 False"} <= set(lines)


def test_prepare_runs_once_in_a_pod_and_ranks_inherit_its_exports(local):
    prepare = "echo once >>log; mkdir out; export A='two\nlines' RANK=9; unset B; exit 0"
    source = """
        if (ATTEMPT, RANK) == (0, 0):
            sys.exit(1)
        print(ATTEMPT, repr(os.environ["A"]), "B" in os.environ, open("../log").read().split())
    """
    spec = {"prepare": prepare, "workingDir": "out", "command": ["python", "../train.py"]}
    run = local.run(jobs.script(source, nodes=2, **spec), B="set")
    assert run.said(r"1 'two\\nlines' False \['once'\]") == [0, 1]


def test_a_failed_prepare_shows_its_output_and_is_tried_again(local):
    prepare = "if [ ! -e tried ]; then touch tried; echo mirror down; false; fi; echo fine"
    run = local.run(jobs.script("pass", prepare=prepare))
    assert "[node 0 prepare] mirror down\n" in run.output
    assert run.output.count("[node 0 prepare] fine\n") == 1
    assert (run.status["attempt"], run.status["restarts"]) == (0, 0)


def test_ranks_do_not_inherit_the_exports_of_a_try_that_failed(local):
    prepare = "if [ -e tried ]; then exec true; fi; touch tried; export STALE=1; false"
    run = local.run(jobs.script("print('STALE' in os.environ)", prepare=prepare))
    assert run.said("False") == [0]


@pytest.mark.parametrize("ending", ["false", "kill $PPID; sleep 600"], ids=["fails", "is stopped"])
def test_a_prepare_that_does_not_finish_leaves_no_secrets_on_disk(local, tmp_path, ending):
    # As in a pod, whose volume outlives the agent.
    keep_home = f'trap : TERM; export OWN="${Variable.HOME}"; "$@"; cp -r "$OWN" {tmp_path}/home'
    spec = {"entrypoint": ["sh", "-c", keep_home, "sh"], "failurePolicy": {"maxRestarts": 0}}
    job = jobs.script("pass", prepare=f'touch "$OWN/ran"; {ending}', **spec)
    local.run(job, code=1, KEY="a secret")
    files = [path for path in (tmp_path / "home").iterdir() if path.is_file()]
    assert "ran" in [path.name for path in files]
    assert [path.name for path in files if b"a secret" in path.read_bytes()] == []


def test_a_prepare_that_keeps_failing_fails_the_job_with_its_last_output(local):
    prepare = '[ "$NODE_RANK" = 0 ] || { echo no such package; exit 3; }'
    job = jobs.script("print('ran')", nodes=2, prepare=prepare, failurePolicy={"maxRestarts": 1})
    run = local.run(job, code=1)
    assert run.output.count("[node 1 prepare] no such package\n") == 2
    assert "node 1 (localhost): prepare exited with code 3" in run.status["message"]
    assert run.said("ran") == []


def test_the_entrypoint_goes_in_front_of_the_agent(local):
    entrypoint = ["sh", "-c", 'export FROM=entrypoint-$NODE_RANK; exec "$@"', "sh"]
    run = local.run(jobs.script("print(os.environ['FROM'])", nodes=2, entrypoint=entrypoint))
    assert run.said("entrypoint-1") == [1]


def test_a_missing_working_folder_is_a_setup_error(local):
    run = local.run(jobs.script("pass", workingDir="nowhere"), code=1)
    [failure] = run.status["failures"]
    assert (failure["cause"], "working folder" in failure["message"]) == ("Setup", True)


def test_node_0_logs_the_map_once_and_healthy_cards_keep_their_fast_paths(local, tmp_path):
    source = """
        disabled = os.environ.keys() & {"NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"}
        print(os.environ["CUDA_VISIBLE_DEVICES"], list(disabled))
        sys.exit(RANK == 0 and ATTEMPT == 0)
    """
    path = nvidia.install(tmp_path, nvidia.machine([nvidia.H100] * 4))
    run = local.run(jobs.script(source, nodes=2, gpusPerNode=2), PATH=path)
    line = f"rank 3 is local rank 1 of node 1 (localhost): cuda:1 ({nvidia.H100}, GPU-3a3b)"
    assert run.output.count(line) == 1
    assert set(run.said(r"2,3 \[\]")) == {2, 3}
