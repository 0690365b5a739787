import smol
from smol.commands.options import Board, Json
from smol.commands.progress import ConsoleReporter
from smol.commands.terminal import printable, write, write_json, write_table


def scoreboard(board: Board = None, as_json: Json = False) -> None:
    """Show the results that bench has recorded."""
    from smol.scoreboard.tables import HEADINGS, N_TEXT_COLUMNS, tabulate

    records = smol.read_scoreboard(board, reporter=ConsoleReporter())
    if as_json:
        write_json({"records": records})
        return
    if not records:
        write("The scoreboard has no records. `smol bench MODEL` adds one.\n")
    for index, (title, rows) in enumerate(tabulate(records).items()):
        write(("\n" if index else "") + printable(title) + "\n")
        write_table(HEADINGS, rows, n_text_columns=N_TEXT_COLUMNS)
