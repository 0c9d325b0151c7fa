"""Converts the jobs of other operators into TrainingJobs, for `rankwise import`."""
