"""The agent: one per node, it starts, watches and stops that node's ranks."""
