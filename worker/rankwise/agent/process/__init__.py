"""Starts, signals and collects the processes of a node, and relays their output."""
