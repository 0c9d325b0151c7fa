"""Real multi-process JAX on CPU, in each shape of the ownership rule."""

import pytest

from tests.support import jobs

REPORT = """
    import jax, numpy
    from jax.experimental import multihost_utils
    assert jax.process_index() == RANK
    total = multihost_utils.process_allgather(numpy.array(RANK + 1)).sum()
    own = jax.config.read("jax_cuda_visible_devices")
    print(f"coordinator={jax.distributed.is_initialized()} sum={total} gpus={own}")
"""
INIT = """
    import rankwise
    ctx = rankwise.init_jax()
    assert rankwise.init_jax() == ctx and ctx.rank == RANK and len(ctx.devices) == 1
"""


@pytest.mark.parametrize(
    ("nodes", "procs", "gpus", "total"),
    [(1, 1, ["all"], 1), (2, 1, ["all"] * 2, 3), (1, 2, "01", 3), (2, 2, "0101", 10)],
    ids=["alone", "one on each node", "several on one node", "several on each node"],
)
def test_init_jax(local, nodes, procs, gpus, total):
    run = local.run(jobs.script(INIT + REPORT, nodes=nodes, procsPerNode=procs))
    for rank, own in enumerate(gpus):
        assert rank in run.said(f"coordinator={len(gpus) > 1} sum={total} gpus={own}")
    assert run.status["attempt"] == 0


def test_auto_init_does_the_same_for_a_script_that_only_imports_jax(local):
    run = local.run(jobs.script(REPORT, procsPerNode=2, autoInit="Jax"))
    assert run.said("coordinator=True sum=3 gpus=1") == [1]
