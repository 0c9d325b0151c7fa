"""The program of the test job. This folder is shipped as the job's files and runs on each rank.

It runs in the user's image, so it needs only Python 3.10, the standard library and PyTorch 2.6,
and its modules import each other by relative names. It measures and prints; the CLI judges.
"""
