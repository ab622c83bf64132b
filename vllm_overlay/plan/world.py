"""What is known of all of a server's GPUs. Every rank holds the same, so any group's plan needs no vote."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vllm_overlay.machine.model import Machine
from vllm_overlay.plan import peers
from vllm_overlay.plan.decide import Plan, Request, avoided_danger, make_plan


@dataclass(frozen=True)
class HostFacts:
    ranks: tuple[int, ...]
    machine: Machine
    """The GPUs of those ranks, in that order."""
    proved: frozenset[peers.Pair] | None = None
    """None where no probe has run."""


@dataclass(frozen=True)
class World:
    hosts: tuple[HostFacts, ...]
    request: Request
    nccl_level: str | None = None
    """NCCL_P2P_LEVEL, as the user set it."""

    def plan_for(self, ranks: Sequence[int]) -> Plan:
        hosts = [host for host in self.hosts if set(host.ranks).intersection(ranks)]
        request = replace(self.request, ranks=len(ranks), hosts=len(hosts))
        if len(hosts) > 1:
            gpus = {
                rank: gpu for host in hosts for rank, gpu in zip(host.ranks, host.machine.gpus, strict=True)
            }
            return make_plan(Machine(tuple(gpus[rank] for rank in ranks)), request)
        [host] = hosts
        at = [host.ranks.index(rank) for rank in ranks]
        proved = host.proved and frozenset(
            (at.index(a), at.index(b)) for a, b in host.proved if {a, b} <= {*at}
        )
        return make_plan(host.machine.select(at), request, proved)

    def obstacle(self, ranks: Sequence[int]) -> str | None:
        """Why code that the user asked for cannot map memory among those of `ranks` that share a host."""
        for host in self.hosts:
            at = [position for position, rank in enumerate(host.ranks) if rank in ranks]
            if len(at) < 2:
                continue
            if self.request.nccl_p2p_disabled:
                return "NCCL_P2P_DISABLE=1 turns peer memory off"
            if self.request.custom_all_reduce_disabled:
                return "--disable-custom-all-reduce turns peer memory off"
            if danger := avoided_danger(host.machine.select(at), self.request.allreduce):
                return danger
            safe = peers.safe_pairs(host.machine, host.proved or frozenset()) | peers.shared_pairs(
                host.machine
            )
            for a, b in ((a, b) for a in at for b in at if a != b and (a, b) not in safe):
                source, target = (host.machine.gpus[position].index for position in (a, b))
                return f"GPU {source} has no proved access to the memory of GPU {target}"
        return None


def pairs_to_probe(machine: Machine, request: Request, nccl_level: str | None) -> list[peers.Pair]:
    """Empty where the user has turned peer access over PCIe off, or where trying it could do harm."""
    if request.nccl_p2p_disabled or nccl_level == "NVL" or avoided_danger(machine, request.allreduce):
        return []
    # Where NVML does not show a GeForce card's claim, only a patched driver would let the probe through.
    return [
        (a, b)
        for a, b in peers.claimed_pairs(machine)
        if request.allreduce == "peer" or not machine.gpus[a].geforce
    ]


def keeps_nccl_to_nvlink(world: World) -> bool:
    """A level that the user chose gives way only to a probe that failed."""
    if world.request.nccl_p2p_disabled or world.nccl_level == "NVL":
        return False
    return any(
        set(peers.claimed_pairs(host.machine)).difference(host.proved or ())
        for host in world.hosts
        if world.nccl_level is None or host.proved is not None
    )


def keeps_graph_buffers_from_nccl(world: World) -> bool:
    """NCCL too maps a graph's own tensors into their peers, long after any probe."""
    return world.request.remapped_memory or any(host.machine.p2p_patched for host in world.hosts)


def multicast_teams(world: World, tensor_parallel_size: int) -> tuple[list[tuple[int, ...]], bool]:
    """The ranks to check together, so that all of NCCL's groups are covered; and whether none spans hosts."""
    ranks, size = range(world.request.ranks), tensor_parallel_size
    plans = {(group := tuple(ranks[at : at + size])): world.plan_for(group) for at in ranks[::size]}
    if any(plan.peer_memory and not plan.one_host for plan in plans.values()):
        return [group for group, plan in plans.items() if plan.peer_memory], False
    islands = [
        tuple(host.ranks[position] for position in island)
        for host in world.hosts
        if not (avoided_danger(host.machine, world.request.allreduce) or peers.shared_pairs(host.machine))
        for island in host.machine.nvlink_islands or ()
    ]
    return [team for team in islands if len(team) > 1 and not world.request.nccl_p2p_disabled], True
