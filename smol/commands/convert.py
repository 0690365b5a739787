import re
from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

import smol
from smol.commands.options import Force, Json
from smol.commands.progress import ConsoleReporter
from smol.commands.terminal import megabytes, write_fields, write_json
from smol.quant.types import DEFAULT_TYPE, TYPE_NAMES


def convert(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A Hugging Face id, a checkpoint folder or a GGUF file.")
    ],
    output: Annotated[str | None, typer.Option("-o", "--output", metavar="OUT", help="The GGUF file to write.")] = None,
    type_name: Annotated[
        str, typer.Option("--type", metavar="TYPE", help=f"In any letter case: {', '.join(TYPE_NAMES)}.")
    ] = DEFAULT_TYPE,
    portable: Annotated[
        bool, typer.Option("--portable", help="Insist on a file that stock llama.cpp opens, even if it is larger.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the result's size, and write nothing.")] = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Quantize a model into a GGUF file."""
    if output is None and not dry_run:
        raise typer.BadParameter("name the file to write, or pass --dry-run.", param_hint="'-o'")
    result = smol.convert(
        source, output, type_name, portable=portable, dry_run=dry_run, force=force, reporter=ConsoleReporter()
    )
    if as_json:
        write_json(asdict(result))
        return
    fields = {
        "Would write" if dry_run else "Wrote": output or "a GGUF file",
        "Type": result.type_name,
        "Size": f"{megabytes(result.bytes)}, {result.bits_per_weight:.2f} bits a weight",
        "Portable": "yes: stock llama.cpp opens it"
        if result.portable
        else "no: stock llama.cpp refuses it, as some rows fit no stock block. --portable widens those instead.",
    }
    if result.widened:
        fields["Widened"] = _group_by_layer(result.widened)
    write_fields(fields)


def _group_by_layer(names: tuple[str, ...]) -> str:
    counts = Counter(re.sub(r"^blk\.\d+\.", "", name) for name in names)
    return ", ".join(name + (f" in {count} layers" if count > 1 else "") for name, count in counts.items())
