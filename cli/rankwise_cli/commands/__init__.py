"""One file for each command or family of commands, with its flags.

`rankwise --help` and shell completion import all of these files. To keep them quick, a command
imports the Kubernetes client, pydantic, YAML and rich inside its function, and not at the top.
A command's docstring is its help text.
"""
