"""What to do about a job and what to say of it, as pure functions of what exists."""
