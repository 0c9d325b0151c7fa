"""What the commands print. A job's words go in only through `terminal.words`."""
