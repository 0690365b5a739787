"""Arguments and options that several commands share. Paths stay strings, so that they are printed as typed."""

from typing import Annotated

import typer

from smol import options

Source = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face id, a checkpoint folder or a GGUF file.")]
ModelPath = Annotated[str, typer.Argument(metavar="MODEL", help="A GGUF file, stock or packed.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
Board = Annotated[str | None, typer.Option("--board", metavar="FILE", help="The scoreboard. Default: your own.")]

Backend = Annotated[
    options.Backend,
    typer.Option("--backend", case_sensitive=False, help="The executor. auto is native, where that can be built."),
]
Threads = Annotated[
    int | None, typer.Option("-t", "--threads", metavar="THREADS", min=1, help="Default: chosen for this machine.")
]
Kv = Annotated[
    options.KvType, typer.Option("--kv", case_sensitive=False, help="The KV cache's type. q8 is half the size.")
]
