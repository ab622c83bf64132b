"""What vLLM's attention back ends on CUDA can do: `validate_configuration` and their constructors' refusals.

A rule stands here only if it is certain. Back ends that are not listed are not judged.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

PLAIN_CACHES = ("auto", "float16", "bfloat16")
_FP8 = ("fp8", "fp8_e4m3")
_PER_TOKEN = ("int4_per_token_head", "int8_per_token_head", "fp8_per_token_head")
_TURBOQUANT = ("turboquant_k8v4", "turboquant_4bit_nc", "turboquant_k3v4_nc", "turboquant_3bit_nc")
_HALVES = ("float16", "bfloat16")
_ANY = range(1000)


class Attention(NamedTuple):
    """What a model's attention asks for."""

    head_sizes: tuple[int, ...] = ()
    latent: bool = False
    sparse: bool = False
    sinks: bool = False


class SelectorConfig(NamedTuple):
    attention: Attention
    capability: int
    """86 for compute capability 8.6."""
    dtype: str
    cache: str


class _Backend(NamedTuple):
    capabilities: range
    caches: Callable[[SelectorConfig], Collection[str]]
    latent: bool = False
    sparse: bool = False
    dtypes: Collection[str] = _HALVES
    sinks: Collection[int] = ()
    """The major compute capabilities on which it has them."""
    takes_head: Callable[[int, int], bool] = lambda size, major: True


def _flash_caches(selector: SelectorConfig) -> Collection[str]:
    return PLAIN_CACHES + _FP8 * (selector.capability // 10 in (9, 10))


def _flashinfer_caches(selector: SelectorConfig) -> Collection[str]:
    packed: tuple[str, ...] = ("nvfp4", "nvfp4_4over6")
    if selector.capability // 10 != 10:
        packed = () if selector.attention.sinks or 64 in selector.attention.head_sizes else packed[:1]
    return (*PLAIN_CACHES, *_FP8, "fp8_e5m2", *packed)


def _on_triton(*quantised: str) -> Callable[[SelectorConfig], Collection[str]]:
    """Triton has FP8 from compute capability 8.9, and bfloat16 from 8.0."""
    return lambda selector: [
        cache
        for cache in (*PLAIN_CACHES, *quantised)
        if selector.capability >= (89 if cache.startswith("fp8") else 80 if cache == "bfloat16" else 0)
    ]


def _sparse(capabilities: range, dtypes: Collection[str]) -> _Backend:
    """A back end for sparse MLA. vLLM respells the cache's type for these, so each takes those of all."""
    caches = (*PLAIN_CACHES, *_FP8, "fp8_ds_mla", "nvfp4_ds_mla", "mxfp4_mla")
    return _Backend(capabilities, lambda _: caches, latent=True, sparse=True, dtypes=dtypes)


_BACKENDS = {
    "FLASH_ATTN": _Backend(
        range(80, 1000),
        _flash_caches,
        sinks=(9, 10, 11),
        takes_head=lambda size, major: size % 8 == 0 and size <= (512 if major in (9, 10, 11) else 256),
    ),
    "FLASHINFER": _Backend(
        range(80, 122),
        _flashinfer_caches,
        sinks=(9, 10, 12),
        takes_head=lambda size, major: size in (64, 128, 256, 512),
    ),
    "TRITON_ATTN": _Backend(
        _ANY,
        _on_triton(*_FP8, "fp8_e5m2", *_PER_TOKEN),
        dtypes=(*_HALVES, "float32"),
        sinks=_ANY,
        takes_head=lambda size, major: size >= 32,
    ),
    "FLEX_ATTENTION": _Backend(_ANY, lambda _: PLAIN_CACHES, dtypes=(*_HALVES, "float32")),
    "TURBOQUANT": _Backend(_ANY, lambda _: _TURBOQUANT),
    "TRITON_MLA": _Backend(_ANY, _on_triton(*_FP8), latent=True),
    "FLASH_ATTN_MLA": _Backend(range(90, 100), lambda _: PLAIN_CACHES, latent=True),
    "FLASHMLA": _Backend(range(90, 100), lambda _: PLAIN_CACHES + _FP8, latent=True),
    "FLASHINFER_MLA": _Backend(range(100, 110), lambda _: PLAIN_CACHES + _FP8, latent=True),
    "CUTLASS_MLA": _Backend(range(100, 110), lambda _: PLAIN_CACHES + _FP8, latent=True),
    "FLASH_ATTN_MLA_SPARSE": _Backend(range(90, 100), lambda _: PLAIN_CACHES, latent=True, sparse=True),
    "FLASHMLA_SPARSE": _sparse(range(90, 110), ("bfloat16",)),
    "FLASHINFER_MLA_SPARSE": _sparse(range(100, 110), _HALVES),
    "FLASHINFER_MLA_SPARSE_SM120": _sparse(range(120, 130), ("bfloat16",)),
}


def obstacles(selector: SelectorConfig, chosen: str | None) -> dict[str, str]:
    """Why each back end that vLLM would try is out. Empty if one will do."""
    kind = selector.attention.latent, selector.attention.sparse
    names = [name for name, backend in _BACKENDS.items() if (backend.latent, backend.sparse) == kind]
    if chosen and chosen not in _BACKENDS:
        return {}
    found = {name: _obstacle(_BACKENDS[name], selector) for name in ([chosen] if chosen else names)}
    return found if all(found.values()) else {}


def _obstacle(backend: _Backend, selector: SelectorConfig) -> str:
    attention, major = selector.attention, selector.capability // 10
    if selector.capability not in backend.capabilities:
        return "does not run"
    if backend.latent != attention.latent:
        return "has no latent attention" if attention.latent else "is only for latent attention"
    if backend.sparse != attention.sparse:
        return "has no sparse attention" if attention.sparse else "is only for sparse attention"
    if selector.dtype not in backend.dtypes:
        return f"has no {selector.dtype}"
    if attention.sinks and major not in backend.sinks:
        return "has no attention sinks"
    if odd := [size for size in attention.head_sizes if not backend.takes_head(size, major)]:
        return f"has no heads of {odd[0]}"
    if selector.cache not in backend.caches(selector):
        return f"has no {selector.cache[:40]} cache"
    return ""
