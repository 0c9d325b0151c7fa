"""Inside a rank: splits a few steps into work, waiting for data, and waiting for peers."""
