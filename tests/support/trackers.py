"""Lets a test run an experiment tracker that sends nothing anywhere."""

import contextlib
import select
import socket


@contextlib.contextmanager
def offline_wandb(folder):
    """Yields W&B's variables. Each address in them is the test's own, and must not be dialled."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        settings = {"MODE": "offline", "ERROR_REPORTING": "false"}
        settings |= dict.fromkeys(["BASE_URL", "X_STATS_COREWEAVE_METADATA_BASE_URL"], address)
        settings |= {f"X_DISABLE_{name}": "true" for name in ("STATS", "META", "MACHINE_INFO")}
        settings |= {f"{name}_DIR": str(folder) for name in ("CACHE", "CONFIG", "DATA")}
        yield {f"WANDB_{name}": value for name, value in settings.items()}
        assert not select.select([server], [], [], 0)[0]
