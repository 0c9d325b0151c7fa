"""Warm starts, from inside a rank.

A running rank records which installed libraries its script imports. A standby is the next attempt's
command, started early and held in `sitecustomize`, where it imports them. Once released, it goes on
to the script as any interpreter does, and a gate checks the script's imports against its own.
"""
