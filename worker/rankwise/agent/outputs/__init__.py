"""Keeps a pod's log, and the files that its ranks write, in the job's output folder."""
