"""The probe: it lives in each Python rank, and tells the agent how that rank is doing.

Nothing here may fail or block the script, so every hook swallows its own errors.
"""
