"""What runs in a pod for `rankwise shell` and `rankwise cp`.

The CLI sends the source of `shell` or `archive` along with each command, so they import nothing of
Rankwise. That way they work beside a worker of any release, and in a pod that has none.
"""
