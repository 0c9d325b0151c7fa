"""What a standby loads, of the libraries that a script first imports after CUDA has started."""

import pytest

from tests.support.warm import READY, Project, seen, was_warm

EARLY = "import os; was_early = not os.path.exists(os.environ['CRASH'])\n"
STARTS_CUDA = {
    "through PyTorch": "import torch; table = torch.ones(8, device='cuda')",
    "through ctypes": """
import ctypes
driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
driver.cuInit(0), driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
""",
    # Its constructor runs as it is loaded, where no guard in Python could stop it.
    "in native code": "import ctypes, os; ctypes.CDLL(os.path.abspath('libkernels.so'))",
}
NATIVE = """
#include <dlfcn.h>
__attribute__((constructor)) static void start(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context;
  ((int (*)(int))dlsym(driver, "cuInit"))(0);
  ((int (*)(void**, int))dlsym(driver, "cuDevicePrimaryCtxRetain"))(&context, 0);
}
"""


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(source, id=how, marks=[pytest.mark.extended] * (how == "through ctypes"))
        for how, source in STARTS_CUDA.items()
    ],
)
def test_it_loads_a_harmless_library_and_leaves_out_one_that_starts_cuda(local, gpus, source):
    project = Project(local, **gpus.env)
    project.write("kernels.c", NATIVE)
    local.spawn("cc", "-shared", "-fPIC", "kernels.c", "-o", "libkernels.so").finish()
    project.library("harmless", EARLY + "import _sqlite3")
    project.library("kernels", EARLY + source)
    project.script("""
        import torch
        torch.ones(1, device="cuda")
        import harmless, kernels
        seen = harmless.was_early, kernels.was_early
    """)
    run = project.start(gpusPerNode=1).logs(READY)
    project.crash.touch()
    assert (seen(run.finish()), was_warm(run)) == ([[True, False]], True)
    assert "standbys that leave out kernels" in run.output
    gpus.assert_contexts([(0, 0)] * 2)
