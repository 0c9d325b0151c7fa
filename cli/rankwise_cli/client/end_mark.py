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
        output, _, after = bytes(arrived).partition(mark)
        if after:
            output, self.exit_code = output + after[1:], after[0]
        else:
            output = bytes(arrived)
        start = output.rfind(mark[:1], -len(mark))
        may_begin_mark = self.exit_code is None and start >= 0 and mark.startswith(output[start:])
        end = start if may_begin_mark and not is_last else len(output)
        arrived[:] = output[end:]
        return output[:end]
