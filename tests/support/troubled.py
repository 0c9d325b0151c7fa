"""A script whose rank 1 reads slowly. A file `diverge` turns its loss NaN, and soon ends it."""

from tests.support import jobs

SOURCE = f"""
{jobs.IMPORT_TORCH}
import rankwise
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

class Data(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.15 * RANK)
            yield torch.ones(1)

diverged = torch.zeros(1)
for step, batch in enumerate(torch.utils.data.DataLoader(Data())):
    time.sleep(0.05)
    model(batch).sum().backward()
    optimizer.step()
    diverged += os.path.exists(os.environ.get("DIVERGE", "diverge"))
    dist.all_reduce(diverged, dist.ReduceOp.MAX)
    rankwise.report(step, loss=float("nan") if diverged and RANK == 1 else 1 / (step + 1))
    if diverged > 5:
        break
dist.destroy_process_group()
"""
SLOW = r"rank 1 (on \S+ )?is \S+ times slower than its peers, in its data loader; the job runs at"
NOT_FINITE = r"loss became NaN or infinite on rank 1 at step \d+"
