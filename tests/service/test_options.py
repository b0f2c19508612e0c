"""What `Placement` makes of `replicas`, and what one node does with two."""

import time

import pytest

import raybuffer as rb
from tests.cluster.nodes import live_groups


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicas": 0}, "replicas must be at least 1, not 0"),
        ({"replicas": 3}, "replicas is 3, but at most 2 are supported"),
        ({"replicas": True}, "replicas must be a whole number, not True"),
        ({"replicas": "2"}, "replicas must be a whole number, not '2'"),
        ({"replicas": 2, "strategy": "STRICT_PACK"}, 'needs two nodes, but strategy="STRICT_PACK"'),
    ],
)
def test_replicas_that_cannot_work_are_refused(options, message):
    with pytest.raises(rb.ConfigError, match=message):
        rb.Placement(**options)


def test_a_private_ray_refuses_replicas_without_a_wait(ray_session):
    before, start = live_groups(), time.monotonic()
    with pytest.raises(rb.PlacementError, match=r"needs 2 nodes .* has 1 such node, of 1 in all"):
        rb.serve(rb.Spec(100), rb.Placement(replicas=2), timeout=120)
    assert time.monotonic() - start < 30
    assert live_groups() == before
