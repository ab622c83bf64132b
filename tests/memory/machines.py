from tests.support.fake_nvml import make_machine

GH200 = make_machine(1, name="NVIDIA GH200 480GB", memory_numa_node=1)
GB10 = make_machine(1, name="NVIDIA GB10", memory_bytes=None, used_bytes=None, free_bytes=None)
H100 = make_machine(1, name="NVIDIA H100 PCIe")
