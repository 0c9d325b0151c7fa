"""From evidence to a verdict. Pure functions, shared by the probe, agent and coordinator."""
