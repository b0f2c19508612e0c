"""What `scripts/bench/messages.py` counts at scale holds on a small one."""

import importlib

import pytest

import raybuffer as rb


@pytest.mark.parametrize("shards", [1, 4])
def test_messages_grow_with_chunks_and_blocks(shards, monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "scripts" / "bench")
    messages = importlib.import_module("messages")
    counts = messages.count(shards, 8, 0.25, rb.Uniform(), [messages.BATCHES])
    a_writer = counts[messages.WRITES][0] * shards / 8
    assert a_writer == pytest.approx(2 * 20, rel=0.1)  # a call and a reply every 50 ms
    assert 0 < counts[messages.BATCHES][0] < shards / 5
