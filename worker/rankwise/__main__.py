"""Starts the worker. Any Python 3 can parse this file, so that an old one gets a clear message."""

import json
import os
import signal
import sys

# The kernel drops a signal for which PID 1 has no handler, and the agent sets its own only later.
signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

if sys.version_info < (3, 10):  # noqa: UP036
    message = "python3 in this image is %d.%d; Rankwise needs 3.10 or newer" % sys.version_info[:2]  # noqa: UP031
    if "RANKWISE_NOTE" in os.environ:
        history = {"failures": [{"cause": "Setup", "message": message}]}
        with open(os.environ["RANKWISE_NOTE"], "w") as file:
            json.dump({"outcome": "Failed", "history": history, "message": message}, file)
    sys.exit(message)

from rankwise.agent.main import main  # noqa: E402

main()
