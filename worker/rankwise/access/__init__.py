"""What runs in a pod for `rankwise shell` and `rankwise cp`.

Only `environment` is part of the agent. The CLI sends the source of the others with its command, so
they import nothing of Rankwise. They work beside a worker of any release, and in a pod without one.
"""
