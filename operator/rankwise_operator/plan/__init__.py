"""The objects that a job needs, as pure functions of its spec."""
