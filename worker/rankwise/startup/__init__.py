"""What runs when a rank's interpreter starts. This folder comes first on a rank's PYTHONPATH.

Every module here can shadow one of the user's, so `sitecustomize` is the only one.
"""

import os

FOLDER = os.path.dirname(__file__)

# What the agent tells the code inside a rank.
ATTEMPT = "RANKWISE_ATTEMPT"
AUTO_INIT = "RANKWISE_AUTO_INIT"
FILES = "RANKWISE_FILES"
GPUS = "RANKWISE_GPUS"  # how many the node sees, if that is known
PROBE = "RANKWISE_PROBE"  # the agent's port, and a secret
PROBED = "RANKWISE_PROBED"  # the pid of the process that is the rank, set by its probe
REFUSAL_FILE = "RANKWISE_REFUSAL_FILE"  # where a nested launcher says why it did not start
RECORD = "RANKWISE_RECORD"  # the agent's pid, if its own children are to record their imports
STANDBY = "RANKWISE_STANDBY"  # the descriptor on which a standby hears from its agent
# A dry run has this value in place of that descriptor. An interpreter that could be a standby then
# exits with this code.
DRY_RUN, DRY_RUN_EXIT_CODE = "dry-run", 86

# The variables that change with each attempt. A standby gets them only when it is released.
PER_ATTEMPT = frozenset(
    {
        *("MASTER_ADDR", "MASTER_PORT", "XLA_COORDINATOR_PORT", ATTEMPT, PROBE, REFUSAL_FILE),
        *("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS", "TORCHELASTIC_ERROR_FILE"),
    }
)
