"""Warm starts, from inside a rank.

A running rank records which installed libraries its script imports (`recording`). A standby is the
next attempt's command, started early and kept waiting in `sitecustomize`. There it imports those
libraries (`standby`), and is stopped if one does what only a rank may do (`guards`). It can become
its local rank at any node and size, unless an import has relied on those (`position`). Once
released, it checks that no edit of the user's files can affect those imports (`edits`). It then
runs the script as any interpreter does, and each of the script's imports is compared with the one
that the standby made (`import_check`).
"""
