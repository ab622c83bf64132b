import mmap
import os
import signal
import time
from pathlib import Path

from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_overlay.memory import page_cache


class Worker(CPUWorker):
    """Loads the model, maps the weights again, and kills its engine core, as the OOM killer might."""

    def load_model(self, **options):
        weights = Path(self.model_config.model, "model.safetensors")
        print("cached before loading:", page_cache.cached_bytes(weights))
        super().load_model(**options)
        print("cached after loading:", page_cache.cached_bytes(weights))
        with weights.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
            pages.read()
            print("cached at death:", page_cache.cached_bytes(weights), flush=True)
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600)
