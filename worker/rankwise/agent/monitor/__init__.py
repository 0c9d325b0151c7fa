"""Watches a node's ranks during one attempt: their progress, their state and why they fail."""
