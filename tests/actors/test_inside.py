"""reshard called from an actor or a task that holds every CPU of the cluster."""

import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tests.support import plain_model
from tests.support.ray_cluster import grow

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(head, tmp_path_factory):
    grow(head, cpus=2)
    return plain_model.save(tmp_path_factory.mktemp("model"), ffn=256, layers=1)


@pytest.mark.parametrize(("caller", "cpus"), [("actor", 2), ("task", 2), ("task in a group", 1)])
def test_it_finishes_on_the_callers_cpus(caller, cpus, model, tmp_path):
    def work():
        import reshard

        result = reshard.convert(model, tmp_path, "megatron", tp=2)
        if caller == "actor":
            assert reshard.verify(model, tmp_path, workers=1).ok
            assert reshard.diff(model, tmp_path, workers=1).ok
        return result.executor, result.workers, result.verify["ok"]

    class Trainer:
        def save(self):
            return work()

    options = {"num_cpus": cpus}
    if "group" in caller:
        group = ray.util.placement_group([{"CPU": 1}] * 2)
        options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, 0, True)
    if caller == "actor":
        trainer = ray.remote(Trainer).options(**options).remote()
        reply = trainer.save.remote()
    else:
        reply = ray.remote(work).options(**options).remote()
    assert ray.get(reply, timeout=300) == ("ray", cpus, True)
