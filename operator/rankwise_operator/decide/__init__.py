"""What to do about a job and what to say about it, as pure functions of what exists.

`steps.py` is the place to start. Nothing here does I/O: a decision is given the time, and returns
a status and the actions of `actions.py`. Only a new `Verdict` reads the clock, for its timestamp.
"""
