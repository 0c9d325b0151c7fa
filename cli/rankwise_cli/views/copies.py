"""What `cp` and `run --fetch` say about a finished copy."""

from rich.filesize import decimal

from rankwise.text import count
from rankwise_cli.client.transfer import Copy
from rankwise_cli.output import say


def say_copied(copy: Copy) -> None:
    for note in copy.notes:
        say(note)
    amount = f"{count(copy.files, 'file')}, {decimal(copy.size)}"
    say(f"copied {copy.source} to {copy.target} ({amount})")
