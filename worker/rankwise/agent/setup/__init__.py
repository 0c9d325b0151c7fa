"""Gets a node ready, and works out the command and the environment of each of its ranks."""
