"""An ordinary DDP script on NCCL, which trains until its first attempt is ended from outside."""

import re

# DDP, FSDP and optimizers import this on first use. A script that has just run this line spares
# that import the garbage collector, which saves a third of its CPU time.
IMPORT_DYNAMO = "import gc; gc.disable(); import torch._dynamo as _; gc.freeze(); gc.enable()"

SCRIPT = """
    import torch, torch.distributed as dist
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5 if ATTEMPT else 100_000):
        time.sleep(0.1)
        optimizer.zero_grad()
        (loss := model(torch.ones(4, 8, device="cuda")).sum()).backward()
        optimizer.step()
        loss.item()
        if step == 0:
            print(f"attempt {ATTEMPT} on {dist.get_backend()} pid {os.getpid()} at {time.time()}")
    dist.destroy_process_group()
"""
# A SIGTERM handler that does not exit. Lightning's is like this: it leaves stopping to the training
# loop, which cannot stop while it waits for a dead peer.
HANDLER = "\n    signal.signal(signal.SIGTERM, lambda *_: None)"


def first_steps(output, attempt):
    """Maps each rank of an attempt to its pid and the time of its first step."""
    pattern = rf"^\[rank (\d+)\] attempt {attempt} on nccl pid (\d+) at (\S+)$"
    found = re.findall(pattern, output, re.MULTILINE)
    return {int(rank): (int(pid), float(when)) for rank, pid, when in found}
