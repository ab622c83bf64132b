"""Real host memory, with CUDA's pinning calls faked. test_gpu_pinning.py has the real ones."""

import ctypes
import mmap

import pytest
import torch
from cuda.bindings import driver

from vllm_overlay.memory import pinning

OK, REFUSED = driver.CUresult.CUDA_SUCCESS, driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY


class FakeCuda:
    def __init__(self):
        self.shared_page_tables, self.refuses = False, set()
        self.registered, self.allocated, self.busy = {}, {}, True

    def __getattr__(self, name):
        return getattr(driver, name)

    def cuCtxGetCurrent(self):
        return OK, 1

    cuCtxGetDevice = cuCtxPopCurrent = cuCtxGetCurrent

    def cuCtxPushCurrent(self, _):
        return (OK,)

    def cuCtxSynchronize(self):
        self.busy = False

    def cuDeviceGetAttribute(self, *_):
        return OK, self.shared_page_tables

    def cuMemHostRegister(self, address, size, _):
        if "register" in self.refuses:
            return (REFUSED,)
        self.registered[address] = size
        return (OK,)

    def cuMemHostUnregister(self, address):
        assert not self.busy
        del self.registered[address]

    def cuMemHostAlloc(self, size, _):
        if "allocate" in self.refuses:
            return REFUSED, None
        block = ctypes.create_string_buffer(size)
        self.allocated[ctypes.addressof(block)] = block
        return OK, ctypes.addressof(block)

    def cuMemFreeHost(self, address):
        assert not self.busy
        del self.allocated[address]


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    monkeypatch.setattr(pinning, "_driver", lambda: fake)
    return fake


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int32])
@pytest.mark.parametrize(
    "view",
    [lambda t: t, lambda t: t.T, lambda t: t[::2, 3:], lambda t: t[5, 5]],
    ids=["dense", "transposed", "sliced", "scalar"],
)
def test_a_copy_has_torchs_values_and_layout_and_pins_whole_pages_only(cuda, dtype, view):
    weight = view((torch.arange(96 * 100) % 13).reshape(96, 100).to(dtype))

    with torch.device("meta"):  # vLLM builds a model under its device.
        copy = pinning.host_copy(weight, pin=True)

    assert torch.equal(copy.float(), weight.float())
    assert (copy.dtype, copy.stride()) == (dtype, torch.empty_like(weight).stride())
    assert 0 <= cuda.registered[copy.data_ptr()] - weight.nbytes < mmap.PAGESIZE


@pytest.mark.parametrize("way", ["registered", "shared page tables", "registering refused"])
def test_the_memory_lives_as_long_as_any_view_of_it(cuda, way):
    cuda.shared_page_tables = way == "shared page tables"
    cuda.refuses = {"register"} if way == "registering refused" else set()
    blocks = cuda.registered if way == "registered" else cuda.allocated

    view = pinning.host_copy(torch.arange(3000), pin=True)[2998:]
    assert (len(blocks), view.tolist()) == (1, [2998, 2999])

    del view
    assert not blocks


def test_a_host_that_is_full_is_a_clear_error(cuda):
    cuda.refuses = {"register", "allocate"}

    with pytest.raises(MemoryError, match=r"4,000 more bytes.*Offload less"):
        pinning.host_copy(torch.ones(1000), pin=True)


def test_nothing_is_pinned_unless_asked(cuda):
    assert pinning.host_copy(torch.ones(3), pin=False).tolist() == [1, 1, 1]
    assert not cuda.registered


def test_vllms_prefetch_offloader_pins_through_it(cuda, monkeypatch):
    from vllm.model_executor.offloader import prefetch

    monkeypatch.setattr(prefetch, "should_pin_memory", lambda: True)
    layer = torch.nn.Linear(1024, 48, bias=False)
    weight = layer.weight.detach().clone()

    prefetch._CpuParamOffloader(layer, "weight")

    assert cuda.registered == {layer.weight.data_ptr(): weight.nbytes}
    assert torch.equal(layer.weight, weight)
