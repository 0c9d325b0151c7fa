"""Turns what the user wrote, in a file or as flags, into a valid TrainingJob."""
