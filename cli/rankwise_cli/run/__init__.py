"""The steps of `rankwise run`: shipping the code, following the job and reporting its result."""
