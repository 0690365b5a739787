from dataclasses import asdict
from typing import Annotated

import typer

import smol
from smol.commands.options import Json
from smol.commands.progress import ConsoleReporter
from smol.commands.terminal import megabytes, printable, write, write_json, write_table

app = typer.Typer(no_args_is_help=True, help="List or remove the models and executors that smol has kept.")


@app.command("list")
def list_entries(as_json: Json = False) -> None:
    """List what the cache holds."""
    from smol.files import cache_dir

    entries = smol.list_cache()
    total_bytes = sum(entry.bytes for entry in entries)
    if as_json:
        write_json({"path": cache_dir(), "bytes": total_bytes, "entries": [asdict(entry) for entry in entries]})
        return
    if entries:
        rows = ((entry.name, entry.kind, megabytes(entry.bytes)) for entry in entries)
        write_table(("name", "kind", "size"), rows, n_text_columns=2)
    write(f"{megabytes(total_bytes) if entries else 'Nothing'} in {printable(str(cache_dir()))}\n")


@app.command("rm")
def remove(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME", help="A name from `smol cache list`, or a model as given to run."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every entry.")] = False,
    as_json: Json = False,
) -> None:
    """Remove entries. smol makes them again when it needs them."""
    if bool(names) == everything:
        raise typer.BadParameter("give the names to remove, or --all, but not both.")
    removed = smol.remove_from_cache(names or [entry.name for entry in smol.list_cache()], reporter=ConsoleReporter())
    total_bytes = sum(entry.bytes for entry in removed)
    if as_json:
        write_json({"bytes": total_bytes, "removed": [asdict(entry) for entry in removed]})
    else:
        write("".join(f"Removed {printable(entry.name)}\n" for entry in removed) + f"Freed {megabytes(total_bytes)}\n")
