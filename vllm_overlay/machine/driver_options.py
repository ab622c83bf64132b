"""The NVIDIA kernel module's registry keys, from /proc/driver/nvidia/params or a modprobe line."""

import re

Dwords = tuple[tuple[str, str], ...]

_OPTION = re.compile(
    r'RegistryDwords(PerDevice)?[*`"]{0,3}[ \t]{0,99}[:=][ \t]{0,99}'
    r"""(?:["']{1,2}([^"'\n]{0,4096})|(\S{0,4096}))""",
    re.IGNORECASE,
)
_PAIR = re.compile(r"\b(\w{1,99}) ?= ?([\w:.]+)")


def read_dwords(text: str) -> Dwords | None:
    """None where the text does not show the option."""
    options = _OPTION.findall(text)
    pairs = [pair for _, quoted, bare in options for pair in _PAIR.findall(quoted or bare)]
    if not pairs and all(per_device for per_device, _, _ in options):
        return None
    return tuple(dict.fromkeys(pair for pair in pairs if pair[0].lower() != "pci"))


def forcing_dwords(dwords: Dwords) -> Dwords:
    return tuple((key, value) for key, value in dwords if _forces(key.lower(), value))


def forces_p2p(dwords: Dwords | None) -> bool | None:
    return None if dwords is None else bool(forcing_dwords(dwords))


def _forces(key: str, value: str) -> bool:
    """After nvrm_registry.h in the open kernel modules.

    PeerMappingOverride is no sign: it lets network cards map GPU memory, on healthy machines too.
    """
    if key not in ("forcep2p", "rmforcep2ptype", "rmpciep2ptype"):
        return False
    try:
        number = int(value, 16 if value.lower().startswith("0x") else 10)
    except ValueError:
        return True
    if key == "forcep2p":  # Bits 1:0 are for reads and 5:4 for writes: 0 forbids, 1 forces, 2 leaves alone.
        return 1 in (number & 3, number >> 4 & 3)
    return number != 0
