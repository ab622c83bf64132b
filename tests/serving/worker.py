"""The benchmark's worker, which also starts int4 models on an older driver, and hybrid ones quickly."""

import torch
from cuda.bindings import runtime
from vllm.model_executor.layers.quantization.utils import marlin_utils

from vllm_overlay.bench import worker as bench_worker
from vllm_overlay.overlap import calibration, relay

_WHEELS_CUDA = 13020
_runs, _run = [], relay.Relay.run


def _counted(*arguments):
    _runs.append(None)
    return _run(*arguments)


class Worker(bench_worker.Worker):
    def load_model(self, *arguments, **options):
        # On Hopper, Marlin is PTX that an older driver cannot load. vLLM then takes its other int4 kernels.
        if runtime.cudaDriverGetVersion()[1] < _WHEELS_CUDA and torch.cuda.get_device_capability() == (9, 0):
            marlin_utils.check_moe_marlin_supports_layer = lambda *_, **__: False
        bench_worker.skip_triton_autotune()
        # A small model may gain nothing from overlap, and its values are still to be checked.
        calibration._MARGIN, relay.Relay.run = 0, _counted
        if self.parallel_config.world_size > 4:
            # A rank then has 16 SMs of a shared H200, where a wide cluster can stall all ranks. In a
            # trace of MiniMax-M2 at TP=6, cuBLAS took none for halves of 256 tokens and more.
            calibration.FEWEST_TOKENS = 512
        return super().load_model(*arguments, **options)

    def count_runs_in_halves(self):
        """Gives the runs since the last call."""
        count, _runs[:] = len(_runs), []
        return count
