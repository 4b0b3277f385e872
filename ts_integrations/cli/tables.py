"""Prints a table so that it can be pasted."""

import click
from rich.console import Console
from rich.table import Table


def print_table(console: Console, table: Table) -> None:
    """Without trailing spaces, and with ``#`` for bars where the output cannot take block characters."""
    with console.capture() as capture:
        console.print(table)
    for line in capture.get().splitlines():
        if console.options.ascii_only:
            line = "".join(character if character.isascii() else "#" for character in line)
        click.echo(line.rstrip(), color=console.is_terminal)
