"""Looks from outside at ranks that have no probe, which is also what refuses a nested launcher."""

from collections.abc import Mapping

from rankwise import startup
from rankwise.agent.process.process_tree import ProcessTree
from rankwise.console import log
from rankwise.launchers.nesting import nested_launcher
from rankwise.protocol.verdict import Cause, Verdict

# After this long, a rank is taken to have started whatever it is going to.
LOOKOUT_SECONDS = 60.0


class UnprobedCheck:
    def __init__(self) -> None:
        self._suspects: set[int] = set()
        self._has_warned = False

    def look(self, unprobed: Mapping[int, int]) -> Verdict | None:
        """`unprobed` has the pid that each such rank was started with."""
        tree, earlier, self._suspects = ProcessTree(), self._suspects, set()
        for rank, pid in unprobed.items():
            for process in tree.family(pid):
                if rank and (command := process.command) and (fix := nested_launcher(command)):
                    return Verdict(Cause.SETUP, fix)
            for script in tree.scripts(pid)[0]:
                if (env := script.environment) and not any(startup.FOLDER in it for it in env):
                    self._suspects.add(script.pid)
                    if script.pid in earlier and not self._has_warned:
                        self._has_warned = True
                        log(
                            f"warning: rank {rank} runs Python with PYTHONPATH replaced, so it has "
                            "no autoInit, progress or hang detection; add to that variable instead"
                        )
        return None
