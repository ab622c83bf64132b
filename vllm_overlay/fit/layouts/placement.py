"""Which cards a shape should take, and in which order."""

from collections.abc import Callable, Sequence

from vllm_overlay.fit.hardware import card_of
from vllm_overlay.fit.layouts.shapes import Shape
from vllm_overlay.fit.layouts.speed import link_bandwidth, rating
from vllm_overlay.fit.unlike_cards import capability
from vllm_overlay.machine.model import Machine, is_nvlink
from vllm_overlay.utils.sizes import MIB

_HOPS = {"PIX": 1, "PXB": 2, "PHB": 3, "NODE": 4, "SYS": 6}
_ROOM_STEP = 256 * MIB
"""Cards whose free memory differs by less are alike."""
_Key = Callable[[int], tuple[float, ...]]


def placements(machine: Machine, pool: Sequence[int], shape: Shape) -> list[tuple[int, ...]]:
    """Positions in rank order: the roomiest cards, the fastest, the best slots, and the nearest."""

    def room(at: int) -> float:
        card = card_of(machine.gpus[at])
        return round((card.memory_bytes - card.used_bytes) / _ROOM_STEP)

    def pace(at: int) -> float:
        return rating(machine.gpus[at]).memory_bandwidth

    def slot(at: int) -> float:
        return link_bandwidth(machine.gpus[at])

    def nearness(at: int) -> float:
        return -sum(sorted(_hops(machine, at, other) for other in pool if other != at)[: shape.width - 1])

    found: dict[object, tuple[int, ...]] = {}
    for order in ((room, slot, pace), (pace, slot, room), (slot, room, pace), (nearness, slot, room, pace)):

        def key(at: int, order: Sequence[Callable[[int], float]] = order) -> tuple[float, ...]:
            return (*(each(at) for each in order), not machine.gpus[at].drives_display, -at)

        for by_distance in (True, False):
            chosen = _oldest_first(machine, _groups(machine, pool, shape, key, by_distance))
            groups = [chosen[at : at + shape.width] for at in range(0, len(chosen), shape.width)]
            hops = [sum(_hops(machine, a, b) for a in group for b in group if a < b) for group in groups]
            found.setdefault((*((room(at), pace(at), slot(at)) for at in chosen), *hops), chosen)
    return list(found.values())


def _groups(
    machine: Machine, pool: Sequence[int], shape: Shape, key: _Key, by_distance: bool
) -> list[list[int]]:
    """The tensor-parallel groups. Each starts with the best card that is left."""
    left, groups = sorted(pool, key=key, reverse=True), []
    for _ in range(shape.stages * shape.replicas):
        group = [left.pop(0)]
        while len(group) < shape.width:
            distances = [by_distance * sum(_hops(machine, at, other) for other in group) for at in left]
            group.append(left.pop(distances.index(min(distances))))
        groups.append(group)
    return groups


def _oldest_first(machine: Machine, groups: list[list[int]]) -> tuple[int, ...]:
    """Orders the GPUs with one of the oldest first, since vLLM chooses every rank's kernels by that one."""

    def age(at: int) -> tuple[int, int]:
        return capability(machine.gpus[at])

    ordered = [sorted(group, key=lambda at: (age(at), at)) for group in groups]
    return tuple(at for group in sorted(ordered, key=lambda group: (age(group[0]), group[0])) for at in group)


def _hops(machine: Machine, a: int, b: int) -> int:
    link = machine.link(a, b)
    return 0 if is_nvlink(link) else _HOPS.get(link or "", _HOPS["PHB"])
