"""Local mode: the operator's plan and the real agents, as processes on loopback."""
