"""File locks by which the processes of one pytest run share one cluster."""

import contextlib
import fcntl


class ClusterLocks:
    """One process's locks. All processes of a run must name the same folder.

    The kernel releases the locks of a process that dies, so a crash blocks no other process.
    """

    def __init__(self, folder):
        self._folder = folder
        self._turn = None  # the locked file, while this process has a turn

    @contextlib.contextmanager
    def alone(self, name):
        """Lets one process at a time into the blocks that give this name."""
        with self._open(name) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    @contextlib.contextmanager
    def shared_setup(self, set_up, tear_down):
        """The first process to enter calls `set_up`, and the last to leave calls `tear_down`."""
        with self._open("users") as users:
            with self.alone("setup"):
                if _is_only_holder(users):
                    set_up()
                fcntl.flock(users, fcntl.LOCK_SH)
            try:
                yield
            finally:
                with self.alone("setup"):
                    is_last = _is_only_holder(users)
                    fcntl.flock(users, fcntl.LOCK_UN)
                    if is_last:
                        tear_down()

    def take_turn(self, is_exclusive):
        """Waits until this process may use the cluster, unless it still has its last turn."""
        if not self._turn:
            # Otherwise a stream of shared turns could keep an exclusive one waiting for ever.
            with self.alone("queue"):
                self._turn = self._open("turn")
                fcntl.flock(self._turn, fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH)

    def end_turn(self):
        if self._turn:
            self._turn.close()
            self._turn = None

    def _open(self, name):
        return (self._folder / f"cluster-{name}.lock").open("w")


def _is_only_holder(file):
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
