"""Adapters share one base network, unless their method changes it."""

import pytest

import dstrain
from dstrain.methods.sft.method import Sft
from dstrain.models.attention.patterns import AttentionPattern
from tests.experts.samples import ANIMALS, NUMBERS, fill_here

PREPARED = []


class Windowed(Sft):
    def prepare_network(self, network):
        network.use_pattern(AttentionPattern(causal=True, window=3))
        PREPARED.append(network)


@pytest.mark.parametrize(("method", "shared"), [("sft", True), (f"{__name__}:Windowed", False)])
def test_an_expert_whose_method_prepares_the_network_gets_its_own(configure, method, shared):
    config = configure("lora", "llama", f"method.name={method}", f"experts.only=[{NUMBERS}, {ANIMALS}]")
    experts = dstrain.load(fill_here(config).library)
    first, second = (experts.model(name).network for name in (NUMBERS, ANIMALS))
    assert (first is second) == shared
    assert (first in PREPARED, second in PREPARED) == (not shared, not shared)
