"""Converting a checkpoint or a GGUF file to a GGUF file of one type."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from smol.errors import SmolError
from smol.files import check_output
from smol.formats.layouts import STOCK
from smol.formats.metadata import Metadata
from smol.formats.model_file import ModelFile, Tensor
from smol.formats.model_writer import model_size_bytes, write_model
from smol.formats.registry import BF16, F32, FORMATS
from smol.formats.repack import verify
from smol.formats.spec import BlockFormat, Bytes
from smol.models.checkpoint import Checkpoint
from smol.models.hub import is_hub_id, local_source
from smol.models.registry import build_program
from smol.quant.encode import encode, load_block_encoder
from smol.quant.recipe import choose_formats
from smol.quant.types import DEFAULT_TYPE, FILE_TYPES, format_name
from smol.reporter import SILENT, Reporter

_F16_MAX = float(np.finfo(np.float16).max)
_MAX_WORKERS = 12  # Each holds about 40 MB.
_QUANTIZATION_VERSION = 2  # llama.cpp's number for the present block layouts.


@dataclass(frozen=True)
class Conversion:
    path: Path | None  # None for a dry run that was given no output.
    bytes: int
    bits_per_weight: float
    portable: bool  # Whether stock llama.cpp opens the file.
    type_name: str  # GGUF's name, such as "Q4_K".
    widened: tuple[str, ...]  # The tensors that `portable` made wider, as "name (TYPE)".


def convert(
    source: str | Path,
    output: Path | None,
    type_name: str = DEFAULT_TYPE,
    *,
    portable: bool = False,
    dry_run: bool = False,
    force: bool = False,
    reporter: Reporter = SILENT,
) -> Conversion:
    """Convert a hub id, a checkpoint's folder or a GGUF file. A dry run gives the same summary and writes nothing."""
    fmt = FORMATS[format_name(type_name)]
    if not dry_run:
        if output is None:
            raise SmolError("The converted model needs a name. Give one with -o, such as `-o model.gguf`.")
        _check_writable(output, force)
        if isinstance(fmt, BlockFormat):
            load_block_encoder()  # If Numba is missing, say so before any download.
    try:
        model = _open_source(source, reporter)
    except OSError as error:
        raise SmolError(f"Could not read {source}: {error.strerror}. Check the path and its permissions.") from error
    tensors, widened = choose_formats(model, fmt, portable=portable, reporter=reporter)
    metadata = Metadata(model.metadata)
    metadata["general.file_type"] = np.uint32(FILE_TYPES[fmt.name])
    metadata["general.quantization_version"] = np.uint32(_QUANTIZATION_VERSION)
    if output is not None and not dry_run:
        _write(model, output, metadata, tensors, force, reporter)
    return Conversion(
        path=output,
        bytes=model_size_bytes(metadata, tensors),
        bits_per_weight=8 * sum(t.size_bytes for t in tensors) / sum(t.n_weights for t in tensors),
        portable=all(tensor.layout is STOCK for tensor in tensors),
        type_name=fmt.name,
        widened=tuple(widened),
    )


def _check_writable(output: Path, force: bool) -> None:
    """Before any download, which may be long."""
    try:
        check_output(output, force=force)
        folder = next(parent for parent in output.absolute().parents if parent.exists())
    except OSError as error:
        raise SmolError(f"Could not write {output}: {error.strerror}. Choose another name.") from error
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise SmolError(f"Could not write {output}: {folder} is not a folder that you can write to. Choose another.")


def _open_source(source: str | Path, reporter: Reporter) -> ModelFile:
    if isinstance(source, str) and is_hub_id(source):
        from smol.models.download import download_checkpoint  # huggingface_hub is slow to import.

        return Checkpoint(download_checkpoint(source, reporter), source.split("/")[1], reporter)
    path = local_source(source)
    if path.is_dir():
        return Checkpoint(path, path.resolve().name, reporter)
    model = ModelFile(path)
    build_program(model, context=1)  # Refuses an unknown architecture or tensor.
    model.check_readable()
    if model.target:
        verify(model, reporter)  # The output has no checksums to show the damage.
    return model


def _write(
    model: ModelFile, output: Path, metadata: Metadata, tensors: Sequence[Tensor], force: bool, reporter: Reporter
) -> None:
    check_output(output, force=force, size_bytes=model_size_bytes(metadata, tensors))
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    n_workers = min(cpus, _MAX_WORKERS)
    pool = ThreadPoolExecutor(n_workers)

    def slabs_in_file_order() -> Iterator[Bytes]:
        pending: deque[Future[Bytes]] = deque()
        for tensor in tensors:
            for matrix in range(tensor.n_matrices):
                for rows in tensor.slabs():
                    pending.append(pool.submit(_convert_slab, model, tensor, matrix, rows))
                    if len(pending) > 2 * n_workers:
                        yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    try:
        with reporter.task("Converting", sum(tensor.size_bytes for tensor in tensors)) as advance:
            slabs = slabs_in_file_order()

            def next_slab(tensor: Tensor, matrix: int, rows: range) -> Bytes:
                stock = next(slabs)
                advance(tensor.layout.size_bytes(tensor.format, len(rows), tensor.cols))
                return stock

            write_model(output, metadata, tensors, next_slab, force=force)
    finally:
        pool.shutdown(cancel_futures=True)


def _convert_slab(model: ModelFile, tensor: Tensor, matrix: int, rows: range) -> Bytes:
    source = model.tensors[tensor.name]
    stock = model.read_stock(source, matrix, rows)
    with np.errstate(invalid="ignore", over="ignore"):
        weights = source.format.decode(stock, source.cols)
        peak = float(np.maximum(weights.max(), -weights.min()))
    if not np.isfinite(peak):
        raise SmolError(f"Tensor {tensor.name} holds NaN or infinite weights. Download the model again.")
    if source.format == tensor.format:
        return stock
    if peak > _F16_MAX and tensor.format not in (F32, BF16):
        raise SmolError(
            f"Tensor {tensor.name} holds a weight of size {peak:.3g}, past the range of {tensor.format.name}. "
            "Use the type bf16 or f32."
        )
    return encode(tensor.format, weights)
