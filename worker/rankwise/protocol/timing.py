"""The times that agents, the coordinator and the operator must agree on.

The RANKWISE_TEST variables shorten them, so that tests need not wait. They are not for real jobs:
if the nodes of a job disagree about the lease, two attempts can run at once.
"""

import os

HEARTBEAT_SECONDS = 1.0
DEFAULT_LEASE_SECONDS = float(os.environ.get("RANKWISE_TEST_LEASE_SECONDS", 15))
# An agent stops its ranks after this long without an acknowledgement from the coordinator. It is
# the job's own value only in an agent's process; the operator goes by each job's spec.
LEASE_SECONDS = float(os.environ.get("RANKWISE_LEASE_SECONDS", DEFAULT_LEASE_SECONDS))
# For SIGKILL to take effect, and for an agent to notice that its lease has run out.
FENCE_MARGIN_SECONDS = 3.0

_MAX_BACKOFF_SECONDS = int(os.environ.get("RANKWISE_TEST_MAX_BACKOFF_SECONDS", 30))
# The wait before the first restart in a row, before the second, and so on.
BACKOFF_SECONDS = tuple(min(seconds, _MAX_BACKOFF_SECONDS) for seconds in (0, 4, 16, 30))

# A job that is below its size waits this long for further pods, so that it grows in few restarts.
BATCH_SECONDS = float(os.environ.get("RANKWISE_TEST_BATCH_SECONDS", 30))

# A stop waits for a script's save until that has written nothing for this long.
SAVE_IDLE_SECONDS = float(os.environ.get("RANKWISE_TEST_SAVE_IDLE_SECONDS", 20))
# The share of training time that snapshots may take. The aim is 2% in all, and this leaves room for
# what cannot be measured, such as the caches that a copy empties.
SNAPSHOT_SHARE = float(os.environ.get("RANKWISE_TEST_SNAPSHOT_SHARE", 0.015))


def fence_seconds(stop_grace: float, lease: float = LEASE_SECONDS) -> float:
    """How long after its last contact an agent is sure to have no ranks left."""
    return lease + stop_grace + FENCE_MARGIN_SECONDS
