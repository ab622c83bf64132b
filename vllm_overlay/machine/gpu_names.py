"""What a GPU's name gives away, for reports that show nothing else of it."""

import re

# The first match counts. From https://developer.nvidia.com/cuda-gpus.
_CAPABILITIES = (
    (r"GB10", (12, 1)),
    (r"G?B300", (10, 3)),
    (r"G?B[12]00", (10, 0)),
    (r"RTX PRO \d{4}\w?|GeForce RTX 50[5-9]0\w?", (12, 0)),
    (r"G?H200|H[18]00|H20", (9, 0)),
    (r"L40S?|L20|L4|Ada|GeForce RTX 40[5-9]0\w?", (8, 9)),
    (r"A[18]00|A30", (8, 0)),
    (r"RTX A\d{3,4}|A40|A10G?|A16|A2|GeForce RTX 30[5-9]0", (8, 6)),
    (r"T4G?|Quadro RTX \d000|TITAN RTX|GeForce RTX 20[678]0|GTX 16\d0", (7, 5)),
    (r"V100S?|TITAN V|GV100", (7, 0)),
    (r"P40?|GTX 10\d0|TITAN Xp|Quadro P\d000", (6, 1)),
    (r"G?P100", (6, 0)),
    (r"M[46]0|GTX 9\d0", (5, 2)),
    (r"K80", (3, 7)),
)


def compute_capability(name: str) -> tuple[int, int] | None:
    for pattern, capability in _CAPABILITIES:
        if re.search(rf"\b(?:{pattern})\b", name):
            return capability
    return None
