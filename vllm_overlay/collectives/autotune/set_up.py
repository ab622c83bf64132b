"""Builds a HostCommunicator: makes what the plan allows, tests each part, and times what passed."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from vllm_overlay.collectives.algorithms import narrow_wire, packed_pair, pipelined
from vllm_overlay.collectives.algorithms.algorithm import Algorithm, Run
from vllm_overlay.collectives.algorithms.copy_engine import CopyEngine
from vllm_overlay.collectives.autotune import self_test
from vllm_overlay.collectives.autotune.table import Timings, make_table
from vllm_overlay.collectives.autotune.timing import find_drift, time_algorithms
from vllm_overlay.collectives.autotune.timing_cache import load_or_measure
from vllm_overlay.collectives.communicator import HostCommunicator
from vllm_overlay.collectives.ops.all_reduce import ALL_REDUCE
from vllm_overlay.collectives.ops.collective import DUPLEX_TURNS, POLL_DELAYS, Collective, Shapes
from vllm_overlay.collectives.ops.registry import COLLECTIVES, KERNELS
from vllm_overlay.collectives.runtime.abort_state import AbortState
from vllm_overlay.collectives.runtime.launcher import FORMATS, Launcher
from vllm_overlay.collectives.runtime.mailboxes import Islands, Mailboxes
from vllm_overlay.distributed import numa
from vllm_overlay.distributed.vote import SetUp
from vllm_overlay.machine import link_timings, nvml
from vllm_overlay.settings import Wire, cache_folder
from vllm_overlay.utils import device as gpu

logger = logging.getLogger("vllm.overlay")

_TEST_DEADLINE = 5.0
"""Seconds. The ranks have just voted, so none is far behind."""
_TEST_CHUNK = 8 << 10
"""Small enough that the self-test's tensors go round every slot."""
_LARGEST = 24 << 20
_LARGE_ONES = "the algorithms for large tensors"


@dataclass(frozen=True)
class Options:
    device: torch.device
    names: list[int]
    """What errors call each rank."""
    deadline: float
    shapes: Shapes = field(default_factory=Shapes)
    baselines: Mapping[str, Run] = field(default_factory=dict)
    """NCCL's collectives. Without them, ours take every size."""
    baseline_version: str = ""
    islands: Islands = ()
    same_bits: bool = False
    """Whether every size must sum in one order."""
    wire: Wire = "exact"
    grids: tuple[int, ...] = pipelined.GRIDS
    """Those that the kernels for large tensors may take."""
    cached: bool = True
    extra_sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By collective, the bytes that this server will often send. Those within its own sizes are timed."""
    extra_algorithms: Mapping[str, Sequence[Algorithm]] = field(default_factory=dict)
    """Others' algorithms that join a collective's race, by its name."""


def nccl_baselines(pynccl: Any, group: dist.ProcessGroup) -> dict[str, Run]:
    """NCCL's collectives as vLLM runs them: through its PyNcclCommunicator, or else through torch."""
    return {each.name: partial(each.nccl, pynccl, group) for each in COLLECTIVES if each.nccl}


def build_communicator(options: Options, set_up: SetUp) -> HostCommunicator:
    """Gives a communicator that has passed its self-tests and has its tables. Call it through Vote.set_up."""
    started = time.monotonic()
    abort_state = AbortState(set_up, options.names, _TEST_DEADLINE)
    launcher = Launcher(set_up, options.device, abort_state, KERNELS)
    host = HostCommunicator(_tested_mailboxes(launcher, options.shapes, (), set_up))
    transfers = set_up.optional(_LARGE_ONES, partial(_tested_transfers, host.mailboxes, options))
    duplex = set_up.optional("the duplex kernels", partial(_test_duplex, host.mailboxes, options.shapes))
    with set_up.step("keep its mailboxes in step"):
        abort_state.check()
    peer = None
    if options.islands:
        peer = set_up.optional(
            "mailboxes in peer memory", partial(_tested_mailboxes, launcher, options.shapes, options.islands)
        )
        abort_state.restart(set_up)
    _list_algorithms(host, peer, DUPLEX_TURNS if duplex else (), transfers or [], options)
    timings = _kept_or_timed(options, set_up, host) if options.cached else _time(options, set_up, host)
    for name in timings:
        _adopt(host, name, timings[name])
    _test_winners(set_up, host, options.shapes)
    if options.wire == "int8" and set_up.rank == 0:
        _report_int8(host, options)
    abort_state.set_deadline(options.deadline)
    launcher.raises = True
    host.seconds_to_start = time.monotonic() - started
    return host


def _report_int8(host: HostCommunicator, options: Options) -> None:
    if host.tables[ALL_REDUCE.name].is_lossy:
        logger.info("The int8 wire is on: large all-reduces are rounded to 8 bits, which changes results.")
        return
    why = "it was no faster here, or failed its self-test"
    if options.same_bits:
        why = "VLLM_BATCH_INVARIANT rules it out"
    elif options.shapes.dtype == torch.float32:
        why = "float32 stays exact"
    logger.warning("VLLM_OVERLAY_WIRE=int8 has no effect: %s.", why)


def _tested_mailboxes(launcher: Launcher, shapes: Shapes, islands: Islands, set_up: SetUp) -> Mailboxes:
    mailboxes = Mailboxes(set_up, launcher, islands)
    self_test.check_small(
        set_up,
        launcher,
        lambda each: [] if each.name in shapes.unused else each.mailbox_algorithms(mailboxes),
    )
    return mailboxes


def _test_duplex(mailboxes: Mailboxes, shapes: Shapes, set_up: SetUp) -> bool:
    self_test.check_small(
        set_up,
        mailboxes.launcher,
        lambda each: [] if each.name in shapes.unused else each.duplex_algorithms(mailboxes, (3,)),
    )
    return True


def _tested_transfers(mailboxes: Mailboxes, options: Options, set_up: SetUp) -> list[Algorithm]:
    engine = CopyEngine(set_up, mailboxes)
    kernel = partial(pipelined.algorithms, mailboxes, engine.memory)
    _test_transfers(mailboxes, engine.algorithms((_TEST_CHUNK,)) + kernel((2,), _TEST_CHUNK // 8), set_up)
    found = engine.algorithms() + kernel(options.grids)
    for wire in narrow_wire.WIRES:
        if FORMATS[options.shapes.dtype] in wire.formats and (
            wire.name == options.wire or not wire.lossy_sum
        ):
            kernel = partial(narrow_wire.algorithms, wire, mailboxes, engine.memory)
            test = partial(_test_transfers, mailboxes, kernel((2,), _TEST_CHUNK // 8))
            found += kernel(options.grids) if set_up.optional(f"the {wire.name} wire", test) else []
    if set_up.size == packed_pair.RANKS and options.shapes.dtype == torch.bfloat16:
        pair = partial(packed_pair.algorithms, mailboxes)
        if set_up.optional(packed_pair.NAME, partial(_test_transfers, mailboxes, pair((2,)))):
            found += pair(grid for grid in options.grids if grid >= packed_pair.FEWEST_BLOCKS)
    return found


def _test_transfers(mailboxes: Mailboxes, transfers: list[Algorithm], set_up: SetUp) -> bool:
    self_test.check_small(
        set_up, mailboxes.launcher, lambda each: each.large_algorithms(mailboxes, transfers)
    )
    return True


def _list_algorithms(
    host: HostCommunicator,
    peer: Mailboxes | None,
    turns: Sequence[int],
    transfers: list[Algorithm],
    options: Options,
) -> None:
    host.extra_algorithms = options.extra_algorithms
    for collective in COLLECTIVES:
        found = collective.mailbox_algorithms(host.mailboxes, POLL_DELAYS)
        found += collective.duplex_algorithms(host.mailboxes, turns)
        found += collective.mailbox_algorithms(peer) if peer else []
        found += collective.large_algorithms(host.mailboxes, transfers)
        found += options.extra_algorithms.get(collective.name, ())
        if collective.unfused:
            found.append(
                Algorithm("unfused", partial(collective.unfused, host), composite=True, is_fallback=True)
            )
        if nccl := options.baselines.get(collective.name):
            found.append(
                Algorithm("NCCL", nccl, sums_in_rank_order=False, is_fallback=True, is_baseline=True)
            )
        host.algorithms[collective.name] = [
            each for each in found if each.sums_in_rank_order or not options.same_bits
        ]


def _kept_or_timed(options: Options, set_up: SetUp, host: HostCommunicator) -> Mapping[str, Timings]:
    bus_id = gpu.bus_id().decode()
    link = bus_id, nvml.read_link(bus_id), numa.node_of(bus_id)
    asked = options.shapes, options.extra_sizes, options.islands, options.baseline_version
    sampled = next(each for each in COLLECTIVES if each.token_bytes(options.shapes))
    operands = partial(_operands_to_time, sampled, options, set_up)
    timings = load_or_measure(
        set_up,
        (gpu.identity(options.device), link, asked),
        host.algorithms,
        partial(_time, options, set_up, host),
        lambda kept: find_drift(set_up, host.mailboxes.launcher, kept[sampled.name], operands),
    )
    if ALL_REDUCE.token_bytes(options.shapes):  # For `vllm-overlay suggest`.
        fastest = {size: min(times.values()) for size, times in timings[ALL_REDUCE.name].items()}
        link_timings.keep(cache_folder(), set_up.gather(str(gpu.identity(options.device)[0])), fastest)
    return timings


def _operands_to_time(collective: Collective, options: Options, set_up: SetUp, size: int) -> tuple[Any, ...]:
    """Operands whose inputs are spread as activations are. Zeros would flatter an algorithm that packs."""
    operands = collective.operands(options.shapes, size, set_up.size, options.device)
    operands[0].normal_(generator=torch.Generator(operands[0].device).manual_seed(set_up.rank))
    return operands


def _time(options: Options, set_up: SetUp, host: HostCommunicator) -> dict[str, Timings]:
    for collective in COLLECTIVES:
        token = collective.token_bytes(options.shapes)
        if not token or (collective.by_rows and not host.takes_rows_of(token)):
            continue
        operands = partial(_operands_to_time, collective, options, set_up)
        sizes = [int(count * token) for count in collective.tokens_to_time if 1 <= count * token <= _LARGEST]
        if collective.takes_narrow_wires and collective.tokens_to_time[-1] * token > _LARGEST:
            sizes.append(_LARGEST)  # A pipeline's lead shows only once it is long full.
        # An algorithm takes no size beyond the last at which it was timed.
        limits = (each.max_bytes for each in options.extra_algorithms.get(collective.name, ()))
        extra = (*options.extra_sizes.get(collective.name, ()), *limits)
        sizes = sorted({*sizes, *(int(size) for size in extra if sizes[0] < size < sizes[-1])})
        launcher, algorithms = host.mailboxes.launcher, host.algorithms[collective.name]
        _adopt(
            host,
            collective.name,
            time_algorithms(set_up, launcher, algorithms, operands, sizes, collective.budget),
        )
    return host.timings


def _adopt(host: HostCommunicator, name: str, timings: Timings) -> None:
    host.timings[name], host.tables[name] = timings, make_table(timings)


def _test_winners(set_up: SetUp, host: HostCommunicator, shapes: Shapes) -> None:
    """Checks what the tables chose. If one for large tensors fails, they choose again without those."""
    check = partial(self_test.check_chosen, host.mailboxes.launcher, shapes)
    large = _winners(host, large=True)
    if large and not set_up.optional(_LARGE_ONES, partial(check, large)):
        for name, algorithms in host.algorithms.items():  # Overlap chooses among these.
            host.algorithms[name] = [each for each in algorithms if not each.for_large_tensors]
        for name, timings in host.timings.items():
            kept = {
                size: {each: time for each, time in times.items() if not each.for_large_tensors}
                for size, times in timings.items()
            }
            _adopt(host, name, {size: times for size, times in kept.items() if times})
    check(_winners(host, large=False), set_up)


def _winners(host: HostCommunicator, large: bool) -> list[self_test.Choice]:
    """Our algorithms in the tables, each with the largest size that it takes, up to the largest timed."""
    winners = []
    for collective in COLLECTIVES:
        if table := host.tables.get(collective.name):
            last = _LARGEST if large else max(host.timings[collective.name])
            sizes = dict(zip(table.algorithms, (*table.limits, last), strict=True))
            winners += [
                (collective, each, size)
                for each, size in sizes.items()
                if each.for_large_tensors == large and not each.is_fallback
            ]
    return winners
