import functools
import os
import time


@functools.cache
def mark_first_step() -> None:
    with open("/out/first-steps", "a") as file:
        print(os.environ["RANK"], os.getpid(), time.time(), file=file)
