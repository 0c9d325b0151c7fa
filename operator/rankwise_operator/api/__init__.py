"""The TrainingJob model: the one source of validation, the CRD and the field reference."""
