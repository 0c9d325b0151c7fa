"""Waiting for a condition, which tests do instead of sleeping."""

import time


def until(condition, seconds=60, describe=lambda: "", pause=0.1):
    """Returns the first true value of `condition`, or fails with the text from `describe`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting after {seconds} s\n{describe()}"
        time.sleep(pause)
    return value
