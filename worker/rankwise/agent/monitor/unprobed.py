"""Checks ranks that have no probe from outside, for mistakes that a probe would have caught."""

from collections.abc import Mapping

from rankwise import startup
from rankwise.agent.process.process_tree import ProcessTree
from rankwise.console import log
from rankwise.launchers.nesting import nested_launcher
from rankwise.protocol.verdict import Cause, Verdict

# After this long, a rank is taken to have started whatever it is going to.
UNPROBED_CHECK_SECONDS = 60.0


class UnprobedCheck:
    """Finds nested launchers, and warns once about a script whose PYTHONPATH was replaced.

    The monitor calls it repeatedly early in an attempt. The warning needs the same process in two
    calls in a row, so that a short-lived helper program does not cause it.
    """

    def __init__(self) -> None:
        self._suspects: set[int] = set()
        self._has_warned = False

    def check(self, unprobed: Mapping[int, int]) -> Verdict | None:
        """Returns a verdict if a rank runs a launcher. `unprobed` has each such rank's pid."""
        tree, earlier, self._suspects = ProcessTree(), self._suspects, set()
        for rank, pid in unprobed.items():
            for process in tree.family(pid):
                if rank and (command := process.command) and (problem := nested_launcher(command)):
                    return Verdict(Cause.SETUP, problem)
            for script in tree.scripts(pid)[0]:
                if (env := script.environment) and not any(
                    startup.FOLDER in variable for variable in env
                ):
                    self._suspects.add(script.pid)
                    if script.pid in earlier and not self._has_warned:
                        self._has_warned = True
                        log(
                            f"warning: rank {rank} runs Python with PYTHONPATH replaced, so it has "
                            "no autoInit, progress or hang detection; add to that variable instead"
                        )
        return None
