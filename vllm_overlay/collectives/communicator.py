"""A group's algorithms, and the tables that say which one takes each size."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from vllm_overlay.collectives.algorithms.algorithm import LARGE_BYTES, Algorithm, Run
from vllm_overlay.collectives.autotune.table import Table, Timings
from vllm_overlay.collectives.runtime.layout import VECTOR_BYTES
from vllm_overlay.collectives.runtime.mailboxes import Mailboxes


class HostCommunicator:
    """What `autotune.set_up` makes, and each module of `ops` is called with. Keys are collectives' names."""

    def __init__(self, mailboxes: Mailboxes) -> None:
        self.mailboxes, self.abort_state, self.size = mailboxes, mailboxes.abort_state, mailboxes.size
        self.algorithms: dict[str, list[Algorithm]] = {}
        self.timings: dict[str, Timings] = {}
        self.tables: dict[str, Table] = {}
        self.seconds_to_start = 0.0
        self.may_run: Callable[[str], bool] = lambda _: True
        """Whether a collective may use the mailboxes just now. They serve one stream at a time."""
        self.extra_algorithms: Mapping[str, Sequence[Algorithm]] = {}
        """What stock vLLM would run beside NCCL. They need no mailbox."""
        self._detour: Callable[[Run], Run] | None = None

    def __str__(self) -> str:
        return f"{self.tables['all_reduce']}; tested and timed in {self.seconds_to_start:.1f} s"

    def choose(self, collective: str, size: int) -> Run | None:
        """What to run for `size` bytes. None leaves the call to vLLM, on every rank alike."""
        if collective not in self.tables:
            return None
        if not self.may_run(collective):
            stocks = self.extra_algorithms.get(collective, ())
            return next((each.run for each in stocks if size <= each.max_bytes), None)
        algorithm = self.tables[collective].choose(size)
        return None if algorithm.is_baseline and not self._detour else self.run_of(algorithm)

    def run_of(self, algorithm: Algorithm) -> Run:
        """Takes the detour, if there is one. Of a composite algorithm, only its collectives do."""
        return self._detour(algorithm.run) if self._detour and not algorithm.composite else algorithm.run

    @contextmanager
    def detoured(self, detour: Callable[[Run], Run], large: Algorithm | None) -> Iterator[None]:
        """Meanwhile every call runs through `detour`, NCCL's too, and large all-reduces take `large`."""
        table = self.tables["all_reduce"]
        self._detour, self.tables["all_reduce"] = (
            detour,
            table.from_on(max(LARGE_BYTES, large.min_bytes), large) if large else table,
        )
        try:
            yield
        finally:
            self._detour, self.tables["all_reduce"] = None, table

    def takes_rows_of(self, size: int) -> bool:
        """Whether a kernel with a thread for each Vector of a row takes rows of `size` bytes."""
        return size % VECTOR_BYTES == 0 and 0 < size <= self.mailboxes.launcher.widest_row
