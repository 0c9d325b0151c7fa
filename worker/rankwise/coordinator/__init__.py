"""The coordinator: one per job, beside node 0's agent. It decides attempts and the outcome."""
