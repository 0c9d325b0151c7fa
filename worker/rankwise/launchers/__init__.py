"""Other launchers: torchrun, which is unwrapped, and those that must not run once per rank."""
