"""Format tables and untrusted text for a command's output and for pytest's terminal."""

import re
from collections.abc import Container, Iterable, Sequence

# Control characters, and the marks that reverse the direction of text. A line feed is kept.
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]+")
_UNLIMITED_WIDTH = 1 << 20

TableCell = str | tuple[str, str]
"""A text, or a text and its rich style, such as ("failed", "red"). It may have several lines."""


def escape_controls(text: str) -> str:
    """Show control characters as escapes, such as `\\x1b`. Line feeds and tabs are kept."""
    return _UNPRINTABLE.sub(lambda it: ascii(it[0])[1:-1].replace("\\t", "\t"), text)


def as_line(text: str) -> str:
    """Escape control characters and line feeds, so that a name cannot start a line of its own."""
    return escape_controls(text).replace("\n", "\\n")


def as_message(text: str) -> str:
    """Escape control characters, and mark each further line so that none looks like a verdict."""
    return escape_controls(text).replace("\n", "\n  | ")


def format_table(
    rows: Iterable[Sequence[TableCell]],
    indent: int = 0,
    right: Container[int] = (),
    colour: bool = False,
) -> str:
    """Return the rows in aligned columns, each line ending in a line feed.

    No text is wrapped, cut or read as markup. A column with no text is left out. `right` has
    the indices of the columns to align right. Styles are shown only with `colour`.
    """
    # Imported here, so that --help and pytest's start stay fast.
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    def to_text(cell: TableCell) -> Text:
        text, style = (cell, "") if isinstance(cell, str) else cell
        return Text.assemble((_UNPRINTABLE.sub(" ", text), style))

    cells = [list(map(to_text, row)) for row in rows]
    used = [number for number, column in enumerate(zip(*cells, strict=True)) if any(column)]
    columns = (Column(justify="right" if number in right else "left") for number in used)
    table = Table.grid(*columns, padding=(0, 2))
    for row in cells:
        table.add_row(*(row[number] for number in used))
    console = Console(width=_UNLIMITED_WIDTH, height=1, color_system="standard" if colour else None)
    with console.capture() as captured:
        console.print(table, crop=False)
    lines = captured.get().splitlines() if used else []
    return "".join(f"{' ' * indent}{line}".rstrip() + "\n" for line in lines)


def print_table(
    rows: Iterable[Sequence[TableCell]], indent: int = 0, right: Container[int] = ()
) -> None:
    """Print the rows as a plain table."""
    print(format_table(rows, indent, right), end="")
