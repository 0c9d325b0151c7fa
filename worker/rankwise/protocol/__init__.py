"""What agents, the coordinator and the operator tell each other, and how."""
