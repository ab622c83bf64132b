"""Runs `vllm-overlay fit` once for each JSON list of arguments on stdin, having imported vLLM only once."""

import contextlib
import io
import json
import os
import sys

from vllm_overlay.cli.main import main
from vllm_overlay.integration.fit import absent_gpu
from vllm_overlay.machine.model import Gpu

replies = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
absent_gpu.describe(Gpu(0, memory_bytes=80 << 30))
absent_gpu.install()

# What most cases import.
import vllm.model_executor.models.minimax_m2  # noqa: E402
import vllm.model_executor.models.transformers  # noqa: E402, F401

from vllm_overlay.integration.fit import command  # noqa: E402

command._parser()
for line in sys.stdin:
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(["fit", *json.loads(line)])
    print(json.dumps({"status": status, "out": out.getvalue(), "err": err.getvalue()}), file=replies)
