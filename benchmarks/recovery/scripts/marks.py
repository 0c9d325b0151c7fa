import functools
import os
import pathlib
import time


def mark_step() -> None:
    """The file's time is that of the latest step at this size."""
    mark_first_step()
    pathlib.Path(f"/out/latest-step-of-{os.environ['WORLD_SIZE']}").touch()


@functools.cache
def mark_first_step() -> None:
    with open("/out/first-steps", "a") as file:
        print(os.environ["RANK"], os.getpid(), time.time(), file=file)
