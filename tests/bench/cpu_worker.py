"""vLLM's CPU worker, with the pool's gates and a profile in which its collectives stand for NCCL's."""

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_overlay.bench import profile, worker


class Worker(CPUWorker):
    def init_device(self):
        worker.wait_at("join")
        super().init_device()
        worker.wait_at("load")

    def compile_or_warm_up_model(self):
        return worker.warm_up_between_gates(super().compile_or_warm_up_model)

    def start_trace(self):
        self._trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
        self._trace.start()

    def stop_trace(self):
        self._trace.stop()
        return profile.summarize(
            ("nccl" if each.name.startswith(("c10d::", "_C::shm")) else each.name, *span)
            for each in self._trace.events()
            if not each.cpu_children or each.name.startswith("c10d::")
            for span in [(each.time_range.start, each.time_range.end)]
        )
