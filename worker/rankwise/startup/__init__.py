"""What runs when a rank's interpreter starts. This folder comes first on a rank's PYTHONPATH.

Every module here can shadow one of the user's, so `sitecustomize` is the only one.
"""

# What the agent tells the code inside a rank.
ATTEMPT = "RANKWISE_ATTEMPT"
AUTO_INIT = "RANKWISE_AUTO_INIT"
FILES = "RANKWISE_FILES"
GPUS = "RANKWISE_GPUS"  # how many the node sees, if that is known
REFUSAL_FILE = "RANKWISE_REFUSAL_FILE"  # where a nested launcher says why it did not start
