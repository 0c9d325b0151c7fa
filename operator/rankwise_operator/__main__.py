"""Starts `rankwise-operator`."""

import signal
import sys


def main() -> None:
    # PID 1 ignores a signal that it has no handler for, and the imports take seconds. A replica
    # that missed its SIGTERM could win the Lease, and then be killed while holding it.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    from rankwise_operator.controller.main import app

    app()


if __name__ == "__main__":
    main()
