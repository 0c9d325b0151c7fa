"""What runs when a rank's interpreter starts. This folder comes first on a rank's PYTHONPATH.

Every module here can shadow one of the user's, so `sitecustomize` is the only one.
"""

import os
import sys
from collections.abc import Mapping

FOLDER = os.path.dirname(__file__)

# What the agent tells the code inside a rank.
ATTEMPT = "RANKWISE_ATTEMPT"
AUTO_INIT = "RANKWISE_AUTO_INIT"
CHECKPOINT = "RANKWISE_CHECKPOINT"  # set if the job has `spec.checkpoint`
DATA_VERSION = "RANKWISE_DATA_VERSION"  # a digest of the shipped files that are not Python source
FILES = "RANKWISE_FILES"
GPUS = "RANKWISE_GPUS"  # how many the node sees, if that is known
LAUNCHER = "RANKWISE_LAUNCHER"  # under `launch: PerNode`, the job's size and address for torchrun
PROBE = "RANKWISE_PROBE"  # the agent's port, and a secret
PROBED = "RANKWISE_PROBED"  # the pid of the process that is the rank, set by its probe
PROXY = "RANKWISE_PROXY"  # the socket on which a launcher's rank asks for a standby
REFUSAL_FILE = "RANKWISE_REFUSAL_FILE"  # where a nested launcher says why it did not start
RECORD = "RANKWISE_RECORD"  # the agent's pid, if its own children are to record their imports
SAVES = "RANKWISE_SAVES"  # the `SaveSettings`, as JSON
SNAPSHOTS = "RANKWISE_SNAPSHOTS"  # a secret, and the socket of the agent's snapshot service
STANDBY = "RANKWISE_STANDBY"  # the descriptor on which a standby hears from its agent
# A dry run has this value in place of that descriptor. An interpreter that could be a standby then
# exits with this code.
DRY_RUN, DRY_RUN_EXIT_CODE = "dry-run", 86
# The agent's answer on the PROXY socket, if it has no standby for that rank yet.
RUN_COLD = b"cold\n"

# The variables that change with each attempt. A standby gets them only when it is released.
PER_ATTEMPT = frozenset(
    {
        *("MASTER_ADDR", "MASTER_PORT", "XLA_COORDINATOR_PORT", ATTEMPT, PROBE, REFUSAL_FILE),
        *("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS", "TORCHELASTIC_ERROR_FILE"),
        *("PET_MASTER_ADDR", "PET_MASTER_PORT", LAUNCHER, SAVES, SNAPSHOTS, DATA_VERSION),
    }
)
# The variables that change with the job's size, and those that change with the pod's node. A
# standby starts with their likely values, and gets the true ones when it is released.
OF_SIZE = frozenset({"WORLD_SIZE", "ROLE_WORLD_SIZE", "GROUP_WORLD_SIZE", "NNODES", "PET_NNODES"})
OF_NODE = frozenset({"RANK", "ROLE_RANK", "GROUP_RANK", "NODE_RANK", "PET_NODE_RANK"})
POSITION = OF_SIZE | OF_NODE


def position_in(env: Mapping[str, str]) -> dict[str, str]:
    return {name: env[name] for name in sorted(POSITION) if name in env}


def is_rank() -> bool:
    """Whether this interpreter was started as a rank, and not as a launcher or a rank's worker."""
    # With RANK alone it may be a launcher, since Kubeflow's convention sets RANK for those.
    has_rank = {"RANK", "LOCAL_RANK"} <= os.environ.keys()
    return has_rank and "multiprocessing." not in " ".join(sys.orig_argv[:6])
