"""What `plan` and `bench` count for a mixture of experts."""

import pytest
from torch.utils.flop_counter import FlopCounterMode

import dstrain
from dstrain.data.batches import MicroBatch
from dstrain.planning.flops import FlopCounter
from dstrain.training.spec import build_run_spec
from tests.loading import untrained
from tests.tiny_types import save_tiny


@pytest.fixture
def configure(make_config, tmp_path_factory):
    def make(kind, **settings):
        folder = save_tiny(tmp_path_factory.mktemp(kind), kind, **settings)
        return make_config("unused", "method.name=sft", f"model.name={folder}")

    return make


@pytest.mark.parametrize(("kind", "head_width"), [("olmoe", 8), ("deepseek_v3", (12 + 6) / 2)])
def test_the_count_of_operations_is_pytorchs_own(configure, kind, head_width):
    config = configure(kind)
    (method, network), example = untrained(config), build_run_spec(config).train[0]
    network.model.set_experts_implementation("eager")  # PyTorch does not count grouped products
    batch, ours = MicroBatch([example], [0], seed=0, step=1), FlopCounter(method, network.requires_grad_())
    with FlopCounterMode(display=False) as counter:
        method.loss(network, batch)["tokens"].backward()
    counts = {str(operation): count for operation, count in counter.get_flop_counts()["Global"].items()}
    products = sum(counts.get(f"aten.{name}", 0) for name in ("mm", "addmm", "addmm_"))
    attention = 12 * 4 * head_width * 2 * len(example) * (len(example) + 1) // 2
    assert ours.collect([batch]) == pytest.approx(products + attention, rel=1e-6)


def test_a_plan_gains_weights_but_hardly_any_work_from_more_experts(configure):
    few, many = (dstrain.plan(configure("olmoe", num_experts=count)) for count in (4, 16))
    assert not any("rough guess" in line for line in many.assumptions)
    assert many.parameters - few.parameters == 2 * 12 * (3 * 24 + 1) * 32
    assert few.flops_per_step < many.flops_per_step < 1.05 * few.flops_per_step
