"""One faulty script, the job that runs it on either backend, and the check of its verdict.

Each is one of two training loops with a fault written into it. `bad` is true on the rank that has
the fault, and the line that the verdict must name ends in `# here`.
"""

import re
import textwrap
from dataclasses import dataclass, field, replace

from tests.support import jobs
from tests.support.ddp import IMPORT_DYNAMO

NODES, PROCS = 2, 2
HEAD = """\
import ctypes, datetime, os, re, signal, sys, threading, time
rank = int(os.environ["RANK"])
bad = rank == {culprit}
{top}
{import_torch}
device = {device!r}
{before}
{select}
dist.init_process_group({backend!r}, {options})
"""
SELECT_GPU = 'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))'
PLAIN = """\
{setup}
for step in range(6):
    due = bad and step == 3
    total = torch.ones(4, device=device)
{body}
    dist.all_reduce(total)  # loop
    total.tolist()  # wait
{after}
dist.barrier()  # end
dist.destroy_process_group()
"""
DDP = """\
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
    def forward(self, x):
        return self.second(self.first(x))  # model
class Data(torch.utils.data.Dataset):
    size = 12
    def __len__(self):
        return self.size
    def __getitem__(self, index):
        return torch.ones(4)
workers = 0
{setup}
{import_dynamo}
model = torch.nn.parallel.DistributedDataParallel(Model().to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in enumerate(torch.utils.data.DataLoader(Data(), 2, num_workers=workers)):
    due = bad and step == 3
{body}
    (loss := model(batch.to(device)).sum()).backward()  # loop
    optimizer.step()
    loss.item()  # wait
{after}
dist.destroy_process_group()  # end
"""


@dataclass(frozen=True)
class Fault:
    """The expected verdict (up to `hint`), and then the parts of the script and of its job."""

    cause: str
    says: str  # a pattern for the message
    line: str | None = "here"  # the comment that marks it
    blames: bool = True  # whether a rank is named
    hint: str | None = None
    loop: str = PLAIN
    top: str = ""
    before: str = ""
    setup: str = ""
    body: str = ""
    after: str = ""
    command: str = "python train.py"
    launch: str = "PerRank"
    hang_timeout: int | None = None  # hangTimeoutSeconds
    options: str = ""  # for init_process_group
    selects_gpu: bool = True
    breaks_gpu: bool = False  # which only the stand-in allows
    culprit: int | None = None  # where the fault needs a particular rank
    # These jobs never restart, so preparing for a warm one would only cost CPU. A few faults turn
    # it on, to show that recording the imports does not change a verdict.
    warm_restart: bool = False
    backend: str = "gloo"
    on_nccl: dict = field(default_factory=dict)  # the fields that differ there

    def on(self, backend):
        """The same fault on another backend."""
        return replace(self, backend=backend, **(self.on_nccl if backend == "nccl" else {}))

    def source(self, culprit):
        """The script, in which the rank `culprit` has the fault."""
        names = ("top", "before", "setup", "after", "options", "backend")
        parts = {name: textwrap.dedent(getattr(self, name)) for name in names}
        parts["device"] = "cuda" if self.backend == "nccl" else "cpu"
        parts["select"] = SELECT_GPU * (self.backend == "nccl" and self.selects_gpu)
        body = textwrap.indent(textwrap.dedent(self.body), "    ")
        return (HEAD + self.loop).format(
            culprit=culprit,
            body=body,
            import_torch=jobs.IMPORT_TORCH,
            import_dynamo=IMPORT_DYNAMO,
            **parts,
        )

    def job(self, culprit):
        return jobs.manifest(
            nodes=NODES,
            procsPerNode=PROCS,
            gpusPerNode=PROCS * (self.backend == "nccl"),
            launch=self.launch,
            command=["sh", "-c", self.command.replace("CULPRIT", str(culprit))]
            if ";" in self.command
            else self.command.split(),
            files={"train.py": self.source(culprit)},
            failurePolicy={
                "maxRestarts": 0,
                "maxDisruptions": 0,
                "stopGraceSeconds": 1,
                "warmRestart": self.warm_restart,
                "hangTimeoutSeconds": self.hang_timeout,
            },
        )

    def check(self, status, culprit):
        """Asserts that the job's status has one verdict, and that it is the expected one."""
        [verdict] = status["failures"]
        lines = enumerate(self.source(culprit).splitlines(), start=1)
        marked = [f"train.py:{number}" for number, line in lines if line.endswith(f"# {self.line}")]
        assert len(marked) == (self.line is not None)
        where = (culprit, culprit // PROCS) if self.blames else (None, None)
        found = [verdict.get(key) for key in ("cause", "rank", "nodeIndex", "location")]
        assert found == [self.cause, *where, next(iter(marked), None)], verdict
        assert re.search(self.says, verdict["message"]), verdict
        assert self.hint in verdict.get("hint", "") if self.hint else "hint" not in verdict, verdict
