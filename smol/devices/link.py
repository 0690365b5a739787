"""Requests and replies to an executor's process. docs/protocol.md describes the frames."""

import os
import signal
import struct
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import IO, NoReturn

from smol.errors import SmolError

PROTOCOL_VERSION = 1

_MAGIC = b"\x7fsmol\r\n\x1a"
_HEADER = struct.Struct("<II")
_READ_BYTES = 1 << 16
_EXIT_SECONDS = 2


class Request(IntEnum):
    SYNC = 0
    LOAD_MODEL = 1
    STEP = 2
    KEEP = 3
    GREEDY = 4
    PEAK_RAM = 5
    BANDWIDTH = 6
    SYSTEM = 7
    PROBE_FLASH = 8
    TRAFFIC = 9
    USAGE = 10


class _Reply(IntEnum):
    DONE = 0
    DATA = 1
    NOT_FINITE = 2
    FAILED = 3


def encode_text(path: Path) -> bytes:
    """A count of words, then the bytes and at least one zero."""
    name = os.fsencode(path)
    name += bytes(4 - len(name) % 4)
    return struct.pack("<i", len(name) // 4) + name


class Link:
    """A running executor. A call that is interrupted while it waits does no harm to the next."""

    def __init__(self, command: Sequence[str | Path]) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (It lives as long as the process.)
        try:
            # A session of its own keeps the terminal's Ctrl-C from it: a chat goes on after one.
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors, start_new_session=True
            )
        except OSError as error:
            self._errors.close()
            raise SmolError(
                f"Could not start {command[0]}: {error.strerror}. "
                "Run `smol cache rm` on it, or set SMOL_HOME to a folder whose programs may run."
            ) from error
        assert self.process.stdin and self.process.stdout
        self._to, self._from = self.process.stdin.fileno(), self.process.stdout.fileno()
        self._stop = weakref.finalize(self, _stop, self.process, self._errors)
        self._received = bytearray()
        self._reply_is_due = False
        try:
            self.isa = self._synchronise()
        except BaseException:
            self.close()
            raise

    def call(self, kind: Request, payload: bytes = b"") -> bytearray:
        """The reply's data."""
        self.post(kind, payload)
        return self._read_reply()

    def post(self, kind: Request, payload: bytes = b"") -> None:
        """Ask without waiting. If the request fails, the next one says so."""
        if not self._stop.alive:
            raise SmolError("The executor has stopped. Open the model again.")
        if self._reply_is_due:
            self._synchronise()
        self._send(kind, payload)

    def close(self) -> None:
        self._stop()

    def _synchronise(self) -> str:
        """Skip all that the executor has yet to say. Returns its instruction set."""
        nonce = os.urandom(8)
        marker = _MAGIC + nonce
        self._send(Request.SYNC, nonce)
        while (at := self._received.find(marker)) < 0:
            del self._received[:-_READ_BYTES]
            self._receive()
        del self._received[: at + len(marker)]
        reply = self._read_reply()
        if (version := int.from_bytes(reply[:4], "little")) != PROTOCOL_VERSION:
            self._fail(f"The executor speaks protocol {version}, not {PROTOCOL_VERSION}. Run `smol cache rm` on it.")
        return reply[4:].decode()

    def _send(self, kind: Request, payload: bytes) -> None:
        self._reply_is_due = True
        frame = memoryview(_HEADER.pack(kind, len(payload)) + payload)
        try:
            while frame:
                frame = frame[os.write(self._to, frame) :]
        except BrokenPipeError:
            while True:  # Its last words may say why.
                self._receive()
        except BaseException:
            if len(payload) > 512:  # Shorter writes are atomic. Nothing can follow half a frame.
                self.close()
            raise

    def _read_reply(self) -> bytearray:
        data = bytearray()
        while True:
            kind, size = _HEADER.unpack(self._take(_HEADER.size))
            body = self._take(size)
            if kind == _Reply.DATA:
                data += body
                continue
            if kind == _Reply.FAILED:
                self._fail(body.decode(errors="replace"))
            self._reply_is_due = False
            if kind == _Reply.NOT_FINITE:
                raise FloatingPointError
            return data

    def _take(self, size: int) -> bytearray:
        while len(self._received) < size:
            self._receive()
        taken = self._received[:size]
        del self._received[:size]
        return taken

    def _receive(self) -> None:
        piece = os.read(self._from, _READ_BYTES)
        if not piece:
            self._fail(self._last_words() or self._cause_of_death())
        self._received += piece

    def _last_words(self) -> str | None:
        """The text of a FAILED frame that ends the output."""
        at = self._received.rfind(struct.pack("<I", _Reply.FAILED))
        text = self._received[at + _HEADER.size :]
        is_frame = at >= 0 and self._received[at:].startswith(_HEADER.pack(_Reply.FAILED, len(text)))
        return text.decode(errors="replace") if is_frame else None

    def _cause_of_death(self) -> str:
        try:
            status = self.process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "The executor stopped answering. Run the command again, or try --backend numba."
        if status == -signal.SIGKILL:
            return (
                "The executor was killed, most likely by the system for lack of memory. "
                "Give a smaller budget with --ram, or close other programs."
            )
        self._errors.seek(0)
        said = " ".join(self._errors.read(500).decode(errors="replace").split())
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"The executor died ({how}{': ' + said if said else ''}). Run the command again, or try --backend numba."

    def _fail(self, message: str) -> NoReturn:
        self.close()
        raise SmolError(message)


def _stop(process: subprocess.Popen[bytes], errors: IO[bytes]) -> None:
    """The executor has nothing to save, and may be in the middle of a long pass."""
    with errors, process:
        process.kill()
