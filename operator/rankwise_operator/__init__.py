"""The TrainingJob API, the plan for a job, the decisions about it, and the controller."""
