"""The table of figures that `simulate` and `demo` print."""

from rich.table import Table


def plain_table(first: str, *figures: str) -> Table:
    """A narrow terminal folds the cells. An ellipsis would hide digits, and is not ASCII."""
    table = Table(box=None, pad_edge=False)
    table.add_column(first, overflow="fold")
    for heading in figures:
        table.add_column(heading, justify="right", overflow="fold")
    return table
