"""The benchmark's worker, with torch's profiler."""

from collections import defaultdict

import torch

from vllm_overlay.integration import bench_worker


class Worker(bench_worker.Worker):
    def start_trace(self):
        self._trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._trace.start()

    def stop_trace(self):
        """Each kernel's calls, and their microseconds in all."""
        torch.cuda.synchronize()
        self._trace.stop()
        kernels = defaultdict(list)
        for event in self._trace.events():
            if event.device_type == torch.autograd.DeviceType.CUDA:
                kernels[event.name].append(event.device_time)
        return {name: [len(times), sum(times)] for name, times in kernels.items()}
