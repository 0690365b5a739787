"""A reply in the making: its text piece by piece, and how fast it came."""

from collections.abc import Collection, Iterator
from time import perf_counter
from typing import Literal, NamedTuple, Self

from smol.engine.executor import Traffic
from smol.models.tokenizer import Tokenizer

StopReason = Literal["stop", "length", "context"]


class Trip(NamedTuple):
    """What one call of the executor gave. A part of a long prompt gives no tokens."""

    tokens: list[int]
    n_run: int  # Tokens that the model ran for it.
    traffic: Traffic  # The totals after it.
    n_passes: int


class Reply:
    """Iterate for the text as it is made, or call `finish`. The model runs only while you do.

    The attributes cover what has been handed out so far. A speed is 0.0 until it can be measured.
    """

    def __init__(
        self,
        prompt_tokens: list[int],
        trips: Iterator[Trip],
        tokenizer: Tokenizer,
        max_tokens: int | None,
        stop_ids: Collection[int] | None = None,
    ) -> None:
        self.prompt_tokens = prompt_tokens
        self.tokens: list[int] = []  # Without the stop token.
        self.text = ""
        self.stop_reason: StopReason | None = None  # None until the end, and after an error or an interrupt.
        self.cached_tokens = 0  # How many of the prompt's did not have to be run. Known with the first token.
        self.prefill_tok_s = 0.0  # Over the prompt tokens that were not cached.
        self.decode_tok_s = 0.0  # The tokens after the first, a stop token too, over the time since the first.
        # Over the same time:
        self.flash_bytes_per_token = 0.0
        self.hit_rate = 1.0  # The share of experts, or of a dense model's pieces, that were in memory.
        self.flash_busy = 0.0  # The share of the time that the flash was reading.
        self.link_ms = 0.0  # A token's time on the way to the executor and back.
        self.tokens_per_pass = 1.0  # Of the model. More only with a draft.
        self.accepted_tokens = 0  # The draft's guesses that were right.
        self._stream = tokenizer.stream(after=prompt_tokens)
        stop_ids = tokenizer.stop_ids if stop_ids is None else stop_ids
        # The pieces, and "" before each further call of the executor: a reader's chance to pass them on, or to leave.
        self.pieces_and_pauses = self._make_pieces(self._timed(trips), stop_ids, max_tokens)
        self._pieces = filter(None, self.pieces_and_pauses)

    def __iter__(self) -> Iterator[str]:
        return self._pieces

    def finish(self) -> Self:
        for _ in self._pieces:
            pass
        return self

    def _timed(self, trips: Iterator[Trip]) -> Iterator[list[int]]:
        began, first_at, n_made, first_traffic = perf_counter(), 0.0, 0, Traffic()
        n_passes = n_prefilled = 0
        for trip in trips:
            now = perf_counter()
            if n_made:
                n_decoded, traffic = n_made + len(trip.tokens) - 1, trip.traffic - first_traffic
                self.decode_tok_s = n_decoded / (now - first_at)
                self.flash_bytes_per_token, self.hit_rate = traffic.bytes_read / n_decoded, traffic.hit_rate
                self.flash_busy = min(1.0, traffic.busy_seconds / (now - first_at))
                n_passes += trip.n_passes
                self.tokens_per_pass = n_decoded / n_passes
                self.accepted_tokens += len(trip.tokens) - trip.n_passes
                self.link_ms = 1000 * traffic.link_seconds / n_decoded
            else:
                n_prefilled += trip.n_run
                first_at, first_traffic, self.prefill_tok_s = now, trip.traffic, n_prefilled / (now - began)
                if trip.tokens:
                    self.cached_tokens = max(0, len(self.prompt_tokens) - n_prefilled)
            n_made += len(trip.tokens)
            yield trip.tokens

    def _make_pieces(
        self, trips: Iterator[list[int]], stop_ids: Collection[int], max_tokens: int | None
    ) -> Iterator[str]:
        for tokens in trips:
            for token in tokens:
                if token in stop_ids:
                    yield from self._end("stop")
                    return
                self.tokens.append(token)
                yield from self._hand_out(self._stream.push(token))
            yield ""
        yield from self._end("length" if len(self.tokens) == max_tokens else "context")

    def _end(self, reason: StopReason) -> Iterator[str]:
        self.stop_reason = reason
        yield from self._hand_out(self._stream.flush())

    def _hand_out(self, piece: str) -> Iterator[str]:
        if piece:
            self.text += piece
            yield piece
