"""vLLM's two item caches, the front end's and the engine's, when requests do not arrive as prepared."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
from vllm.config import MultiModalConfig
from vllm.multimodal.cache.lru import LruKeyReplicatedReceiverCache, LruKeyReplicatedSenderCache
from vllm.v1.engine.core_client import InprocClient

from tests.requests import rig

MODEL = SimpleNamespace(get_multimodal_config=MultiModalConfig)


@pytest.fixture
def front_end():
    return LruKeyReplicatedSenderCache(MODEL)


def prepare(front_end):
    item = replace(rig.item(1), mm_hash="hash")
    processed = None if front_end.is_cached_item("hash") else (item.data, [])
    data, _ = front_end.get_and_update_item(processed, "hash")
    return SimpleNamespace(mm_features=[replace(item, data=data)])


def test_requests_carry_an_item_until_one_has_been_sent(front_end):
    engine, received = LruKeyReplicatedReceiverCache(MODEL), []
    client = object.__new__(InprocClient)
    client.engine_core = SimpleNamespace(
        preprocess_add_request=lambda request: (engine.get_and_update_features(request.mm_features), 0),
        add_request=lambda features, _: received.append(features[0].data),
    )
    overtaken, second = prepare(front_end), prepare(front_end)

    client.add_request(second)
    third = prepare(front_end)
    assert third.mm_features[0].data is None
    client.add_request(third)
    client.add_request(overtaken)

    assert received == [rig.item(1).data] * 3


def test_an_item_that_is_never_sent_leaves_with_its_cache_entry(front_end):
    data = weakref.ref(prepare(front_end).mm_features[0].data)
    assert data() is not None

    front_end.clear_cache()

    assert data() is None
