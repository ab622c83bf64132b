"""Checks of the narrow wires. Each runs on every rank."""

import random
import time
from itertools import chain, product

import torch

from tests.collectives.values import assert_sum, draw
from vllm_overlay.collectives import reference
from vllm_overlay.collectives.algorithms import narrow_wire, packed_pair
from vllm_overlay.collectives.ops.all_reduce import ALL_REDUCE
from vllm_overlay.collectives.runtime.launcher import FORMATS


def tiles(seed, ranks, count, dtype):
    """Every rank's input. A tile has any bits, or numbers of any scale whose exponents span 1 to 18."""
    generator = torch.Generator().manual_seed(seed)
    shape, limit = (ranks, count // 32 + 1, 32), 15 if dtype == torch.float16 else 128
    scales = torch.randint(-limit - 8, limit, (1, shape[1], 1), generator=generator)
    spans = torch.randint(1, 19, (*shape[:2], 1), generator=generator)
    exponents = scales - (torch.rand(shape, generator=generator) * spans).floor()
    signs = torch.randint(0, 2, shape, generator=generator) * 2 - 1
    numbers = (signs * (1 + torch.rand(shape, generator=generator)) * exponents.exp2()).to(dtype)
    numbers[:, 5::11] = 0
    numbers[0, 7::23, 3] = torch.inf
    any_bits = torch.arange(count) // 32 % 7 == 3
    return torch.where(any_bits, draw(seed, ranks, count, dtype), numbers.flatten(1)[:, :count])


def mostly_packing(parts, ranks):
    """Nine tiles in ten become ones on these ranks, so that they turn to bare rows late or never."""
    chosen, tile = torch.isin(torch.arange(len(parts)), ranks)[:, None], torch.arange(parts.shape[1]) // 32
    return torch.where(chosen & (tile % 10 > 0), parts.sign().nan_to_num(), parts)


def all_bit_patterns(ranks):
    """Rank 0 has every bf16, in tiles that pack, and the others have -0, which changes no sum."""
    parts = torch.full((ranks, 1 << 16), -0.0, dtype=torch.bfloat16)
    parts[0] = (
        torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(-1, 16, 128).transpose(1, 2).flatten()
    ).view(torch.bfloat16)
    return parts


def _algorithms(rank, mailboxes, wire):
    shapes = [((1, 2), 1024)] if rank.small else [((3,), 1024), ((8, 48), 16 << 10)]
    found = [narrow_wire.algorithms(wire, mailboxes, rank.copy_engine.memory, *shape) for shape in shapes]
    if wire is narrow_wire.PACKED and rank.size == packed_pair.RANKS:
        found.append(packed_pair.algorithms(mailboxes, (2,) if rank.small else (2, 8, 32)))
    return ALL_REDUCE.large_algorithms(mailboxes, chain(*found))


def _sum(rank, algorithm, parts):
    room = torch.full((parts.shape[1] + 64,), 7.0, dtype=parts.dtype, device=rank.device)
    time.sleep(random.choice([0, 0.003]))
    algorithm.run(parts[rank.number].clone().to(rank.device), room[:-64])
    assert (room[-64:].cpu() == 7).all(), "wrote past the end"
    return room[:-64].cpu()


def memory_for_large_tensors(rank):
    """The bytes on the host and on the GPU, which all wires share."""
    rank.mailboxes()
    return rank.copy_engine.memory.part_bytes, rank.copy_engine._landing.nbytes


def with_several_tiles_a_thread(rank):
    """As in serving, where a chunk has more tiles than a block has threads. Its rows turn bare."""
    mailboxes, parts = rank.mailboxes(), tiles(0, rank.size, rank.size * 32 * 2000, torch.bfloat16)
    transfers = narrow_wire.algorithms(narrow_wire.PACKED, mailboxes, rank.copy_engine.memory, (1,), 40 << 10)
    [algorithm] = ALL_REDUCE.large_algorithms(mailboxes, transfers)
    assert_sum(_sum(rank, algorithm, parts), parts, str(algorithm))


def with_a_pair_of_many_turns(rank, deadline=60):
    """As in serving. The warps turn bare for one rank's tiles, at once or midway, or they never do."""
    mailboxes, parts = rank.mailboxes(deadline=deadline), tiles(0, 2, 32 * 2700 + 5, torch.bfloat16)
    [algorithm] = ALL_REDUCE.large_algorithms(mailboxes, packed_pair.algorithms(mailboxes, (1,)))
    packing, of_one = mostly_packing(parts, torch.arange(2)), parts.clone()
    narrow_wire.make_unpackable(of_one[0])
    midway = torch.where(torch.arange(parts.shape[1]) < 32 * 700, packing, of_one)
    for each in (of_one, midway, parts, packing):
        assert_sum(_sum(rank, algorithm, each), each, str(algorithm))
    mailboxes.abort_state.check()


def both_wires(rank, deadline=60):
    """Returns the results' bits. The packed wire must give the exact sum, and int8 its reference's."""
    mailboxes, results = rank.mailboxes(deadline=deadline), []
    counts = (7, 20_011) if rank.small else (7, 20_011, 3_000_001)
    for seed, (dtype, count) in enumerate((dtype, count) for dtype in FORMATS for count in counts):
        parts = tiles(seed, rank.size, count, dtype)
        inputs = [parts]
        if dtype == torch.bfloat16 and count > 7:
            inputs += [mostly_packing(parts, torch.arange(0, rank.size, step)) for step in (1, 2)]
        for algorithm, each in product(_algorithms(rank, mailboxes, narrow_wire.PACKED), inputs):
            assert_sum(_sum(rank, algorithm, each), each, (str(algorithm), dtype, count))
        expected = reference.all_reduce_in_int8(list(parts))
        for algorithm in _algorithms(rank, mailboxes, narrow_wire.INT8):
            results.append(_sum(rank, algorithm, parts))
            wrong = reference.count_differences(results[-1], expected)
            assert wrong == 0, f"{wrong} values are wrong: {algorithm}, {dtype}, {count}"
    parts = all_bit_patterns(rank.size)
    for algorithm in {each.name: each for each in _algorithms(rank, mailboxes, narrow_wire.PACKED)}.values():
        assert_sum(_sum(rank, algorithm, parts), parts, f"every bf16 by {algorithm}")
    mailboxes.abort_state.check()
    return hash(tuple(torch.cat([result.view(torch.uint8) for result in results]).tolist()))
