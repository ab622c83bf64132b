"""Tries the patches on another vLLM, and says which hunks moved and which no longer fit. Changes nothing."""

import argparse
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from package_index import unpack_vllm_source

from vllm_overlay.errors import OverlayError
from vllm_overlay.patching.diff import Patch, load_patches
from vllm_overlay.patching.merge import find_hunk, split_lines


def verdicts(root: Path, patches: Iterable[Patch]) -> Iterator[tuple[str, str]]:
    for patch in patches:
        for path, hunks in patch.files.items():
            lines = split_lines((root / path).read_bytes()) if (root / path).is_file() else None
            for hunk in hunks:
                where = f"{patch.name}.patch  {path}:{hunk.start + 1}"
                places = [] if lines is None else find_hunk(hunk, lines)
                if places == [hunk.start]:
                    yield "same", where
                elif len(places) == 1:
                    yield "moved", f"{where} is now at line {places[0] + 1}"
                elif places:
                    yield "broken", f"{where} fits in {len(places)} places"
                else:
                    yield "broken", f"{where}: {'the file is gone' if lines is None else 'its lines changed'}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", help="a released version, or a folder that holds a stock vllm/")
    given = parser.parse_args().vllm
    with tempfile.TemporaryDirectory() as work:
        if given and Path(given, "vllm").is_dir():
            root = Path(given)
        elif re.fullmatch(r"v?\d[\w.]*", given):
            root = unpack_vllm_source(given.removeprefix("v"), "vllm", Path(work)).parent
        else:
            parser.error(f"{given!r} is neither a version nor a folder that holds vllm/")
        results = list(verdicts(root, load_patches()))
    for verdict, text in results:
        print(f"{verdict:<8}{text}")
    counts = {kind: sum(verdict == kind for verdict, _ in results) for kind in ("same", "moved", "broken")}
    print("Hunks: " + ", ".join(f"{count} {kind}" for kind, count in counts.items()))
    return 1 if counts["broken"] else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OverlayError as error:
        sys.exit(str(error))
