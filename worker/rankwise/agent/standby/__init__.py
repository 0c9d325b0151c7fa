"""Starts each rank's next process ahead of time, so that a restart need not import again."""
