#!/bin/sh
# Makes a virtual environment with a CUDA build of PyTorch: install.sh PYTHON FOLDER TORCH_VERSION
set -eu
python=$1 venv=$2 version=$3
root=$(cd "$(dirname "$0")/../.." && pwd)

[ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"

# The project's pins, except for PyTorch and for SymPy, of which PyTorch 2.6 demands an older one.
# PyTorch itself pins NVIDIA's packages.
grep -Ev '^(torch|sympy)==' "$root/constraints.txt" >"$venv/constraints.txt"
[ "$version" = 2.6.0 ] || grep '^sympy==' "$root/constraints.txt" >>"$venv/constraints.txt"

"$venv/bin/pip" install --quiet --no-compile --constraint "$venv/constraints.txt" \
  "torch==$version" numpy transformers accelerate lightning

# Shows that they work together. It also compiles the modules that tests import, which is much
# quicker than letting pip compile them all.
unset PYTHONDONTWRITEBYTECODE
"$venv/bin/python" -c '
import lightning, torch, torch._dynamo, torch.distributed.fsdp, torch.distributed.pipelining
from transformers import Trainer
assert torch.version.cuda, f"PyTorch {torch.__version__} is not a CUDA build"'
