"""Scrapes a buffer's metrics as Prometheus would."""

import json
import os
import re
import signal
import urllib.error
import urllib.request

import numpy as np
import pytest
import ray
from prometheus_client.parser import text_string_to_metric_families

import raybuffer as rb
from raybuffer.service.shard.metrics import CONSUMER_COUNTERS, CONSUMER_GAUGES, COUNTERS, GAUGES
from tests.cluster.jobs import ROOT
from tests.cluster.nodes import eventually

NAME = 'replay "one" {a=b}'
PREFIX = "ray_raybuffer_"


def series_of(gauges, counters):
    return {PREFIX + name: name for name in gauges} | {f"{PREFIX}{n}_total": n for n in counters}


SERIES, CONSUMER_SERIES = series_of(GAUGES, COUNTERS), series_of(CONSUMER_GAUGES, CONSUMER_COUNTERS)
STEADY = "size", "capacity", "bytes", "stored", "sampled", "stale_updates", "rejected_writes"
STEADY += ("expired",)


def fetch(node, token):
    url = f"http://127.0.0.1:{node['MetricsExportPort']}/metrics"
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return reply.read().decode()


def scrape(consumer=None):
    """The value of each of the buffer's series. One of a restarted shard has an older twin."""
    found = {}
    for node in ray.nodes():
        for family in text_string_to_metric_families(fetch(node, os.environ["RAY_AUTH_TOKEN"])):
            for sample in family.samples:
                labels = (sample.labels.get(each) for each in ("buffer", "shard", "consumer"))
                if tuple(label or None for label in labels) == (NAME, "0", consumer):
                    found.setdefault(sample.name, []).append(sample.value)
    return {name: sum(values) for name, values in found.items()}


def use_in_every_way(replay):
    with pytest.raises(rb.NotReady):
        ray.get(replay.sample(1, timeout=0.3))
    evicted = ray.get(replay.store({"version": np.arange(3)}))
    ray.get(replay.store({"version": np.arange(20)}))
    with pytest.raises(rb.NotReady):
        ray.get(replay.store({"version": np.arange(1)}, timeout=0.3))
    with pytest.raises(rb.SchemaError):
        replay.store({"y": np.arange(1)})
    replay.update_priorities(evicted, np.ones(3))
    ray.get(replay.sample(8))
    replay.set_version(2)


def test_every_metric_is_scraped_and_agrees_with_stats(job):
    @job
    def _():
        limit = rb.Limit(samples_per_insert=1, slack=10, max_lag=0)
        with rb.serve(rb.Spec(20, sampler=rb.Prioritized(), limit=limit), name=NAME) as replay:
            use_in_every_way(replay)
            stats = ray.get(replay.stats())
            assert (stats.size, stats.sampled, stats.stale_updates, stats.expired) == (20, 8, 3, 2)
            above_zero = set()

            def has_caught_up():
                now = {SERIES[name]: value for name, value in scrape().items() if name in SERIES}
                above_zero.update(name for name in now if now[name] > 0)
                is_current = all(now.get(name) == getattr(stats, name) for name in STEADY)
                expected = {*SERIES.values()} - {"restarts", "incomplete"}
                return is_current and above_zero == expected and now

            assert (now := eventually(has_caught_up, 30)), (above_zero, scrape(), stats)
            for name in ("read_wait_seconds", "write_wait_seconds"):
                assert now[name] == pytest.approx(getattr(stats, name))

            os.kill(stats.shards[0].pid, signal.SIGKILL)
            assert eventually(lambda: scrape().get(PREFIX + "restarts") == 1)


def test_each_consumers_counts_are_scraped_under_its_name(job):
    @job
    def _():
        schema = {"prompt": rb.Field((), "int64"), "reward": rb.Field((), "float32", mutable=True)}
        queue = rb.Queue(consumers={NAME: ["prompt"], "train": None}, attempts=2)
        with rb.serve(rb.Spec(64, schema, rb.Group(2, "prompt"), queue), name=NAME) as replay:
            replay.store({"prompt": np.arange(19) // 2})
            for _ in range(2):
                with replay.batches(1, consumer=NAME) as batches:
                    next(batches)
            replay.ack(ray.get(replay.sample(3, consumer=NAME)), keep=[True, False, False])
            ray.get(replay.sample(1, consumer=NAME))
            scorer = {"ready": 4, "leased": 1, "unfilled": 0, "acknowledged": 3}
            scorer |= {"redelivered": 1, "filtered": 2, "dropped": 1}

            def counts(consumer):
                # An older Ray gives each counter again, without "_total".
                found = [each for each in scrape(consumer).items() if each[0] in CONSUMER_SERIES]
                return {CONSUMER_SERIES[k].removeprefix("consumer_"): count for k, count in found}

            assert eventually(lambda: counts(NAME) == scorer, 30), counts(NAME)
            assert counts("train") == {"ready": 0, "leased": 0, "unfilled": 6}
            assert scrape()[PREFIX + "incomplete"] == 1


def test_scraping_needs_the_clusters_token(job):
    @job
    def _():
        with pytest.raises(urllib.error.HTTPError, match=r"40[13]"):
            fetch(ray.nodes()[0], "another")


def test_the_dashboard_and_the_docs_name_every_metric_and_no_other():
    dashboard = json.loads((ROOT / "configs/grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [variable["query"] for variable in dashboard["templating"]["list"]]
    for text in (" ".join(queries), (ROOT / "docs/deployment.md").read_text()):
        assert set(re.findall(r"\bray_raybuffer_\w+", text)) == {*SERIES, *CONSUMER_SERIES}
