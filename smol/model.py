"""A model that is loaded and ready to write."""

import os
from functools import cached_property
from typing import Self

from smol.engine.backends import open_executor
from smol.engine.chat import Chat
from smol.engine.executor import Executor
from smol.engine.generation import Generator
from smol.engine.reply import Reply
from smol.engine.sampling import Sampling
from smol.formats.model_file import ModelFile
from smol.model_cache import packed_model
from smol.models.chat_template import ChatTemplate
from smol.models.registry import build_program, decoder_config
from smol.models.tokenizer import Tokenizer
from smol.options import DEFAULT_OPTIONS, RunOptions
from smol.reporter import SILENT, Reporter

_MAX_DEFAULT_CONTEXT = 4096  # A KV cache for all of a long trained context can outweigh the model.


class Model:
    """A hub id, a checkpoint folder or a GGUF file on a running executor. Close it, or use it in a `with`."""

    def __init__(
        self, source: str | os.PathLike[str], options: RunOptions = DEFAULT_OPTIONS, *, reporter: Reporter = SILENT
    ) -> None:
        file = packed_model(os.fspath(source), reporter)
        self._metadata = file.metadata
        self._reporter = reporter
        context = options.context or min(decoder_config(file.metadata).trained_context, _MAX_DEFAULT_CONTEXT)
        self._executor = start_executor(file, options, context, reporter)
        try:
            # The executor loads the weights meanwhile.
            self._generator = Generator(self._executor, Tokenizer(file.metadata))
        except BaseException:
            self.close()
            raise

    @property
    def backend(self) -> str:
        return self._executor.backend

    @property
    def isa(self) -> str:
        return self._executor.isa

    @property
    def threads(self) -> int:
        return self._executor.threads

    @property
    def context(self) -> int:
        return self._executor.program.context

    def complete(self, text: str, sampling: Sampling, max_tokens: int | None = None) -> Reply:
        """Continue `text` with no chat template. The caller writes the whole prompt, special tokens included."""
        self._generator.check_length(text)
        prompt = self._generator.tokenizer.encode(text, parse_special=True)
        return self._generator.generate(prompt, sampling, max_tokens)

    def chat(self, system_prompt: str | None = None) -> Chat:
        """A new conversation, in the model's chat template."""
        return Chat(self._generator, self._template, system_prompt)

    def peak_ram_bytes(self) -> int:
        """The most memory that the executor has held so far."""
        return self._executor.peak_ram_bytes()

    def close(self) -> None:
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _template(self) -> ChatTemplate | None:
        return ChatTemplate.from_metadata(self._metadata, self._generator.tokenizer, self._reporter)


def start_executor(file: ModelFile, options: RunOptions, context: int, reporter: Reporter) -> Executor:
    """An executor for a packed file. It may still be loading when this returns."""
    trained = decoder_config(file.metadata).trained_context
    if context > trained:
        reporter.note(f"The model was trained on a context of {trained:,} tokens, and gets worse past that.")
    program = build_program(file, context, options.kv)
    return open_executor(file.path, program, backend=options.backend, threads=options.threads, reporter=reporter)
