import time


def until(condition, seconds=60, describe=lambda: ""):
    """The first true value that `condition` returns."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting after {seconds} s\n{describe()}"
        time.sleep(0.1)
    return value
