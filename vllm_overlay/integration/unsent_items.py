"""Keeps a multimodal item's data in the front end until some request has carried it to the engine.

vLLM leaves the data out of every request but the first that it prepares. That one may be refused, be dropped
by its client, or be overtaken, as a stream often is. The engine then fails the next, which is healthy.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary


@dataclass
class _Parcel:
    data: Any


_parcels = WeakValueDictionary[str, _Parcel]()
"""By the item's hash. vLLM's cache entries own them, so its size limit and its resets apply."""


def keep(entry: Any, mm_hash: str, data: Any) -> None:
    entry.parcel = _parcels[mm_hash] = _Parcel(data)


def data_of(entry: Any) -> Any:
    """None once the engine has it."""
    return entry.parcel.data


def sent(request: Any) -> None:
    """Requests reach the engine in the order of sending, so any that is prepared from now on comes later."""
    for feature in request.mm_features or ():
        if (
            feature.data is not None
            and not feature.skip_mm_cache
            and (parcel := _parcels.get(feature.mm_hash))
        ):
            parcel.data = None
