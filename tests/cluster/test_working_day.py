"""A whole day's work, as a user who has only `edit`, and who never needs kubectl."""

import re

from tests.support.cluster import Job
from tests.support.ddp import IMPORT_DYNAMO
from tests.support.jobs import IMPORT_TORCH
from tests.support.waiting import until

TRAINS = f"""
{IMPORT_TORCH}
{IMPORT_DYNAMO}
import os, time, rankwise
from data import target
dist.init_process_group("gloo")
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
wrapped = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
state = rankwise.keep(model=model, optimizer=optimizer)
print(os.environ["RANKWISE_JOB_NAME"], "goes on from step", state.step)
for step in range(state.step, 40):
    optimizer.zero_grad()
    (-wrapped(torch.tensor([target(step)]))).backward()
    optimizer.step()
    print("step", step)
    time.sleep(0.1)
    state.commit()
if dist.get_rank() == 0:
    open("model.pt", "w").write(str(model.weight.item()))
dist.barrier()
dist.destroy_process_group()
"""
BROKEN = """
def target(step):
    if step == 30:
        print("gave up at step", step, file=open("debug.txt", "w"), flush=True)
        raise ValueError("no data for this step")
    return 1.0
"""
MENDED = "def target(step):\n    return 2.0\n"


def test_run_fail_hold_shell_fix_sync_succeed_and_get_the_results(user, ns, test_bed, tmp_path):
    (volume := tmp_path / "results").mkdir()
    (user.folder / "train.py").write_text(TRAINS)
    (user.folder / "data.py").write_text(BROKEN)
    running = user.start(
        *("run", "--name=day", "--nodes=2", f"--image={test_bed.torch_image}", "--hold=600"),
        *("--max-restarts=0", f"--volume={volume}:/results", "--output-path=/results"),
        *("--prepare=export STAGE=prepared", "--", "python", "train.py"),
    )
    running.says("Held: ")
    why = user("why", "day").stdout
    assert ("data.py:5" in why, "rankwise sync day" in why) == (True, True)
    assert "Held" in user("list").stdout
    looked = user("shell", "day", "--node=1", "--", "sh", "-c", "echo $STAGE; ls data.py")
    assert looked.stdout == "prepared\ndata.py\n"

    pods = (job := Job(ns, "day")).pod_names()
    (user.folder / "data.py").write_text(MENDED)
    assert user("sync", "day").stdout == "day runs revision 1, as attempt 1\n"
    assert "day succeeded" in running.ends()
    status = user.data("status", "day")["status"]
    assert (status["restarts"], status["failures"][0]["resumedFrom"]) == (0, "Memory")
    assert job.pod_names() == pods

    ns.kubectl("delete", "pods", job.selector)
    until(lambda: not job.pods())
    logs = user("logs", "day").stdout
    resumed = int(re.findall(r"\[rank 0\] day goes on from step (\d+)", logs)[-1])
    assert resumed > 0
    for rank in (0, 1):
        steps = re.findall(rf"^\[rank {rank}\] step (\d+)$", logs, re.M)
        assert list(map(int, steps)) == [*range(30), *range(resumed, 40)]
    first = user("logs", "day", "--attempt=0").stdout
    assert ("ValueError: no data for this step" in first, "] step 39" in first) == (True, False)
    user("cp", "day:model.pt", ".")
    assert float((user.folder / "model.pt").read_text()) == resumed + 2 * (40 - resumed)
    assert "gave up at step 30" in next(volume.glob("*/node-*/debug.txt")).read_text()
