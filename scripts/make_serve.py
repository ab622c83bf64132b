"""`make serve`. MODEL and ARGS come through the environment, so neither make nor a shell expands them."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

_BEFORE_JSON = re.compile(r"(-[\w.+-]+=)?(?=[{\[])")
_SHELL_WORD = re.compile(r"""(?:[^\s'"\\]|\\[^\r\n]|'[^']*'|"(?:[^"\\]|\\.)*")+(?=\s|\\\s|$)""", re.DOTALL)
_SPACE = re.compile(r"(?:\s|\\\r?\n)*")


def split_arguments(text: str) -> list[str]:
    """Words are quoted as in a shell, and JSON needs no quotes round it."""
    words = []
    while text := text[_length(_SPACE, text) :]:
        if end := _json_length(text):
            words.append(text[:end])
        elif end := _length(_SHELL_WORD, text):
            words += shlex.split(text[:end])
        else:
            sys.exit(f"make serve: ARGS has a quote that is never closed, or a stray backslash, in: {text}")
        text = text[end:]
    return words


def _length(pattern: re.Pattern[str], text: str) -> int:
    return match.end() if (match := pattern.match(text)) else 0


def _json_length(text: str) -> int:
    if not (flag := _BEFORE_JSON.match(text)):
        return 0
    try:
        end = json.JSONDecoder().raw_decode(text, flag.end())[1]
    except ValueError:
        return 0
    return 0 if text[end : end + 1].strip() else end


if __name__ == "__main__":
    model = os.path.expanduser(os.environ.pop("SERVE_MODEL").strip())  # noqa: PTH111 (Path would drop a ./)
    arguments = split_arguments(os.environ.pop("SERVE_ARGS"))
    command = sys.argv[1]
    os.execv(command, [Path(command).name, "serve", model, *arguments])
