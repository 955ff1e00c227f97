"""What may cross between the parent and a worker, and how replicas' replies merge."""

import pickle
from collections import Counter

import numpy as np
import pytest

from samegraph.config.settings import Target
from samegraph.enums import Mode
from samegraph.ipc.messages import Proxy, encode
from samegraph.ipc.replies import BlockReply, TrainReply, merged
from samegraph.results.measures import Memory, Score


class Release(str):
    """As PyTorch's version is, whose class the parent cannot import."""


def test_a_call_arrives_with_its_types():
    class Service:
        def load(self, target, mode):
            return target, mode

    proxy = Proxy(lambda request: pickle.loads(encode(request)).apply_to(Service()))
    target, mode = proxy.load(Target("cuda", 4), mode=Mode.TRAIN)
    assert target == Target("cuda", 4)
    assert mode is Mode.TRAIN


def test_a_frameworks_subclass_arrives_as_the_built_in_type():
    received = pickle.loads(encode([Release("2.9"), np.float64(0.5), Counter("aab")]))
    assert received == ["2.9", 0.5, {"a": 2, "b": 1}]
    assert [type(value) for value in received] == [str, float, dict]


def test_an_array_is_refused_since_the_two_numpys_may_differ():
    with pytest.raises(TypeError, match="ndarray cannot be sent"):
        encode({"x": np.zeros(2)})


def test_the_slowest_replica_sets_the_time_and_memory_adds_up():
    fast, slow = BlockReply({"iteration": [1.0, 1.0]}), BlockReply({"iteration": [1.0, 3.0]})
    assert merged([fast, slow]) is slow
    replies = [Memory(host_bytes=1, idle_bytes=5), Memory(host_bytes=2)]
    assert merged(replies) == Memory(host_bytes=3)
    assert merged(["first", "second"]) == "first"


def test_training_steps_merge_over_all_samples():
    def reply(loss, compute, waited, crc):
        times = {"compute_seconds": compute, "data_seconds": waited}
        return TrainReply(Score(samples=4, loss=loss, top1=0.5, top5=None, **times), [loss], 7, crc)

    both = merged([reply(1.0, 3, 0, crc=10), reply(2.0, 1, 2, crc=12)])
    assert (both.losses, both.crc, both.score.samples) == ([1.5], 15, 8)
    assert (both.score.compute_seconds, both.score.data_seconds) == (1, 2)
