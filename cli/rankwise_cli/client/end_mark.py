"""Finds the end of a command's output, which the pod marks with a random text and the exit code."""

import secrets


class EndMark:
    """The mark's text and, once it has arrived, the byte after it."""

    def __init__(self) -> None:
        self.text = f"\x1e{secrets.token_hex(16)}"
        self.exit_code: int | None = None

    def take_output(self, arrived: bytearray, is_last: bool) -> bytes:
        """Empties `arrived` and returns that without the mark. What may begin the mark stays."""
        mark = self.text.encode()
        if (start := arrived.find(mark, 0, -1)) >= 0:  # with its exit code after it
            self.exit_code = arrived.pop(start + len(mark))
            del arrived[start : start + len(mark)]
        start = arrived.rfind(mark[:1], -len(mark))
        may_begin_mark = self.exit_code is None and start >= 0 and mark.startswith(arrived[start:])
        end = start if may_begin_mark and not is_last else len(arrived)
        output = bytes(arrived[:end])
        del arrived[:end]
        return output
