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
