"""The coordinator: one per job, beside one pod's agent. It decides attempts and the outcome."""
