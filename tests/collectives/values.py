"""Checks of the kernels' values. Each runs on every rank, and the emulator gets the smaller cases."""

import random
import time
from pathlib import Path

import torch
from cuda.bindings import nvrtc

from tests.support import kernels
from vllm_overlay.collectives import reference
from vllm_overlay.collectives.algorithms import pipelined
from vllm_overlay.collectives.autotune.self_test import Case
from vllm_overlay.collectives.ops import add_norm, all_reduce, qk_norm
from vllm_overlay.collectives.ops.all_reduce import ALL_REDUCE, DUPLEX, ONE_SHOT, TWO_SHOT
from vllm_overlay.collectives.ops.collective import Shapes
from vllm_overlay.collectives.ops.gather_scatter import ALL_GATHER, REDUCE_SCATTER, Pieces
from vllm_overlay.collectives.runtime import compiler, layout
from vllm_overlay.collectives.runtime.launcher import FORMATS
from vllm_overlay.utils import device as gpu

METHODS = ((ONE_SHOT, 1), (TWO_SHOT, 1), (DUPLEX, 3))
"""Kernels, each with its turns. An odd number leaves one of the duplex kernel's channels idle at the end."""


def draw(seed, ranks, count, dtype):
    """Every rank's input, in thirds: ordinary numbers, any bits, and the bits that sentinels use."""
    generator = torch.Generator().manual_seed(seed)
    numbers = torch.randn(ranks, count, generator=generator).to(dtype)
    bits = torch.randint(0, 256, (ranks, count * dtype.itemsize), generator=generator, dtype=torch.uint8)
    kind = (torch.arange(count) // 8 + seed) % 9
    parts = torch.where(kind < 3, numbers, bits.view(dtype))
    parts[:, kind == 6] = torch.full_like(bits, 255).view(dtype)[:, kind == 6]
    parts[:, kind == 7] = 0.0
    parts[:, kind == 8] = -0.0
    return parts


def assert_sum(result, parts, what):
    wrong = reference.count_differences(result.cpu(), reference.all_reduce(list(parts)))
    assert wrong == 0, f"{wrong} of {result.numel()} values are wrong: {what}"


def sums_of_every_size(rank, mailboxes):
    """Returns a digest of the results' bits, NaNs included."""
    counts = [1, 9, 24, 25, 248, 249, 3072] + ([4099] if rank.small else [31 * 8 * 8 + 1, 100_003, 700_001])
    digest = []
    for seed, (dtype, count) in enumerate((dtype, count) for dtype in FORMATS for count in counts):
        parts = draw(seed, rank.size, count, dtype)
        for method, turns in METHODS:
            room = torch.full((count + 16,), 7.0, dtype=dtype, device=rank.device)
            source = parts[rank.number].clone().to(rank.device)
            all_reduce.launch(mailboxes, method, source, room[:count], turns=turns)
            assert_sum(room[:count], parts, (method, dtype, count))
            assert (room[count:].cpu() == 7).all(), "wrote past the end"
            digest.append(int(room.cpu().view(torch.uint8).sum()))
    mailboxes.abort_state.check()
    return digest


def graphs_of_mixed_sizes(rank, mailboxes, rounds):
    """Two graphs and eager calls take turns, on new data each time, with ranks held up at random."""
    script, delays = random.Random(0), random.Random(rank.number)
    counts = [8, 40, 200, 1000] + ([] if rank.small else [3072, 12_288, 49_152])
    calls = [(script.choice(METHODS), script.choice(counts)) for _ in range(12)]
    sources = [torch.empty(count, dtype=torch.bfloat16, device=rank.device) for _, count in calls]
    results = [torch.empty_like(source) for source in sources]

    def launch(numbers):
        for number in numbers:
            method, turns = calls[number][0]
            all_reduce.launch(mailboxes, method, sources[number], results[number], turns=turns)

    short, long, eager = range(3), range(3, 10), range(10, 12)
    with (
        gpu.side_stream(rank.device),
        gpu.captured(lambda: launch(short)) as first,
        gpu.captured(lambda: launch(long)) as second,
    ):
        choices = [(short, first.replay), (long, second.replay), (eager, lambda: launch(eager))]
        for round_ in range(rounds):
            numbers, run = script.choice(choices)
            parts = {n: draw(round_ * 12 + n, rank.size, calls[n][1], torch.bfloat16) for n in numbers}
            for number in numbers:
                sources[number].copy_(parts[number][rank.number])
            time.sleep(delays.choice([0, 0, 0, 0.003]))
            run()
            for number in numbers:
                assert_sum(results[number], parts[number], (round_, calls[number]))
            mailboxes.abort_state.check()


def qk_norms(rank, mailboxes):
    cases = [(1, 768, 128), (2, 8, 8), (3, 3072, 512), (21, 64, 32)]
    cases += [(300, 8, 8)] if rank.small else [(257, 768, 128), (4096, 256, 128)]
    for seed, (tokens, q_width, k_width) in enumerate(cases):
        dtype = list(FORMATS)[(seed + rank.size) % 3]
        generator = torch.Generator().manual_seed(seed)
        scales = torch.rand(rank.size, tokens, 1, generator=generator) * 4
        parts = (torch.randn(rank.size, tokens, q_width + 2 * k_width, generator=generator) * scales).to(
            dtype
        )
        weights = [torch.randn(width, generator=generator).to(dtype) for width in (q_width, k_width)]

        def norm(rows, weights=weights):
            results = [rows.new_empty(len(rows), len(weight), device=rank.device) for weight in weights]
            qk_norm.launch(
                mailboxes, rows.clone().to(rank.device), *(w.to(rank.device) for w in weights), *results, 1e-6
            )
            return [result.cpu() for result in results]

        results, alone = norm(parts[rank.number]), norm(parts[rank.number, -1:])
        for side, columns in enumerate(parts.split([q_width, k_width, k_width], dim=2)[:2]):
            exact = reference.rms_norm(list(columns), rank.number, weights[side], 1e-6)
            assert reference.count_beyond_rounding(results[side], exact) == 0, (tokens, dtype, "QK"[side])
            assert torch.equal(results[side][-1:], alone[side]), "a token's result depends on its batch"
    mailboxes.abort_state.check()


def add_norms(rank, mailboxes):
    """The fused kernels, and the norm of a finished sum, give the same bits."""
    cases = [(1, 3072), (3, 8), (5, 264), (2, None)] + ([] if rank.small else [(300, 3072), (37, None)])
    for seed, (tokens, width) in enumerate(cases):
        dtype, gemma = list(FORMATS)[(seed + rank.size) % 3], seed % 2 == 1
        width = width or mailboxes.launcher.widest_row // dtype.itemsize
        generator = torch.Generator().manual_seed(seed)
        *parts, residual = torch.randn(rank.size + 1, tokens, width, generator=generator).to(dtype)
        weight, residual = torch.randn(width, generator=generator).to(dtype), None if seed == 2 else residual
        exact, total = reference.add_norm(parts, residual, weight, 1e-5, gemma)
        shared = [None if part is None else part.clone().to(rank.device) for part in (residual, weight)]
        results = []
        for kernel in add_norm.ADD_NORM.kernels:
            source = (
                (parts[rank.number] if kernel is not add_norm.ALONE else reference.all_reduce(parts))
                .clone()
                .to(rank.device)
            )
            outputs = torch.empty_like(source), torch.empty_like(source)
            turns = 3 if kernel is add_norm.DUPLEX else 1
            add_norm.launch(mailboxes, kernel, source, *shared, *outputs, 1e-5, gemma, turns=turns)
            results.append(outputs[0].cpu())
            assert torch.equal(outputs[1].cpu(), total), (kernel.name, tokens, width, dtype)
        assert reference.count_beyond_rounding(results[0], exact, 1 if gemma else 2) == 0, (width, dtype)
        assert all(torch.equal(results[0], each) for each in results[1:])
    mailboxes.abort_state.check()


def pieces_and_copies(rank, mailboxes):
    """All-gather, reduce-scatter, the islands' sum and the large algorithms: eagerly, and in a graph."""
    sizes, chunks = ((2, 5000), (1024,)) if rank.small else ((2, 100_002, 9_000_000), (64 << 10, 4 << 20))
    plain = (ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER)
    pairs = [(each, algorithm) for each in plain[1:] for algorithm in each.mailbox_algorithms(mailboxes)]
    pairs += [
        (ALL_REDUCE, each) for each in ALL_REDUCE.mailbox_algorithms(mailboxes) if not each.sums_in_rank_order
    ]
    transfers = rank.copy_engine.algorithms(chunks)
    for shape in [((2,), 160)] if rank.small else [((3,), 1024), ((8, 64), 16 << 10)]:
        transfers += pipelined.algorithms(mailboxes, rank.copy_engine.memory, *shape)
    pairs += [
        (each, algorithm) for each in plain for algorithm in each.large_algorithms(mailboxes, transfers)
    ]
    generator, delays = torch.Generator().manual_seed(0), random.Random(rank.number)
    with gpu.side_stream(rank.device):
        for number, (pair, size) in enumerate((pair, size) for pair in pairs for size in sizes):
            case = Case(
                mailboxes.launcher, *pair, Shapes(dtype=list(FORMATS)[(number + rank.size) % 3]), size
            )
            with gpu.captured(case.launch) as graph:
                for run in (case.launch, graph.replay):
                    case.refill(generator)
                    time.sleep(delays.choice([0, 0.003]))
                    run()
                    assert case.count_wrong() == 0, (str(case), size)
    mailboxes.abort_state.check()


def everything(rank, memory):
    mailboxes = rank.mailboxes(memory)
    digest = sums_of_every_size(rank, mailboxes)
    graphs_of_mixed_sizes(rank, mailboxes, rounds=6 if rank.small else 40)
    qk_norms(rank, mailboxes)
    add_norms(rank, mailboxes)
    pieces_and_copies(rank, mailboxes)
    return digest


def everything_as_turing(rank):
    """Runs the PTX that a Turing card's kernels are made from. The driver compiles it for this GPU."""
    compiler._options = lambda _: [b"--gpu-architecture=compute_75", b"--std=c++17"]
    nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN = nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX
    gpu.architecture = lambda _: 75
    assert b".target sm_75" in compiler.cubin(compiler.sources()[0], 75)
    return everything(rank, "host")


def slot_reuse(rank, rounds, deadline):
    graphs_of_mixed_sizes(rank, rank.mailboxes(deadline=deadline), rounds)


def largest_duplex_grids(rank):
    """Two ranks have message counts to spare, where a warp group too many would leave its mark."""
    mailboxes = rank.mailboxes()
    assert len(mailboxes.counts) >= 2 * layout.MAX_WARP_GROUPS
    mailboxes.max_blocks, mailboxes.launcher._num_sms = layout.MAX_WARP_GROUPS, 64
    for collective in (ALL_REDUCE, add_norm.ADD_NORM):
        [duplex] = collective.duplex_algorithms(mailboxes, (1,))
        case = Case(mailboxes.launcher, collective, duplex, Shapes(5120), 14 * 10_240)
        case.refill(torch.Generator().manual_seed(0))
        case.launch()
        assert case.count_wrong() == 0, str(case)
    used = mailboxes.counts.flatten(1).any(1).nonzero().max()
    assert layout.MAX_WARP_GROUPS - 2 <= used < layout.MAX_WARP_GROUPS, used


def pipelined_slot_reuse(rank, deadline):
    mailboxes = rank.mailboxes(deadline=deadline)
    algorithms = ALL_REDUCE.large_algorithms(
        mailboxes, pipelined.algorithms(mailboxes, rank.copy_engine.memory, (1, 2))
    )
    for seed in range(6):
        parts = draw(seed, rank.size, 80_000 + 8000 * seed, torch.bfloat16)
        result = torch.empty_like(parts[0], device=rank.device)
        algorithms[seed % 2].run(parts[rank.number].clone().to(rank.device), result)
        assert_sum(result, parts, seed)


def two_streams(rank):
    """Rank 0's first stream is held up, so unordered launches would meet the others' the wrong way round."""
    mailboxes = rank.mailboxes(deadline=5)
    parts = [draw(seed, rank.size, 3072, torch.bfloat16) for seed in range(2)]
    sources = [part[rank.number].to(rank.device) for part in parts]
    results = [torch.empty_like(source) for source in sources]
    torch.cuda.synchronize()
    for source, result in zip(sources, results, strict=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            if rank.number == 0 and source is sources[0]:
                torch.cuda._sleep(100_000_000)
            all_reduce.launch(mailboxes, ONE_SHOT, source, result)
    torch.cuda.synchronize()
    for result, part in zip(results, parts, strict=True):
        assert_sum(result, part, "on two streams")


def read_by_an_eager_successor(rank):
    """Rank 1 is late, so a kernel that the all-reduce released early would copy the last round's sums."""
    mailboxes = rank.mailboxes()
    reader = kernels.load(rank, Path(__file__).with_name("eager_reader.cu"), "copy")
    source, result, seen = torch.zeros(3, 3072, dtype=torch.bfloat16, device=rank.device)
    job = Pieces((0, 0), result.data_ptr(), seen.data_ptr(), seen.nbytes // layout.VECTOR_BYTES)

    def launch():
        all_reduce.launch(mailboxes, ONE_SHOT, source, result)
        reader.launch(job, 1, 1, gpu.stream_handle(rank.device))

    with gpu.side_stream(rank.device), gpu.captured(launch) as graph:
        for seed, run in enumerate((launch, graph.replay) * 10):
            parts = draw(seed, rank.size, 3072, torch.bfloat16)
            source.copy_(parts[rank.number])
            time.sleep(0.01 * rank.number)
            run()
            assert_sum(seen, parts, "read by the next kernel")
