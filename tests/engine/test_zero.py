"""No rank reads, or holds, the whole model."""

import math
from unittest import mock

from torch.multiprocessing.reductions import StorageWeakRef

from dstrain.config.schema import Config
from dstrain.distributed.launch import run_job
from dstrain.distributed.worker import Job
from dstrain.models.hf.weight_files import WeightFiles
from dstrain.training.trainer import Trainer
from tests import tiny


def measure_on_rank(ranks, config):
    trainer = Trainer(Config.parse(config), ranks)
    total, seen, gathered = sum(map(math.prod, trainer.meta_model.weights.shapes.values())), {}, []

    def count_living_weights(module, *_):
        """By their memory, which a view in autograd's graph could keep after DeepSpeed has let go."""
        seen.update(
            {StorageWeakRef(p.untyped_storage()): p.numel() for p in module.parameters(recurse=False)}
        )
        gathered.append(sum(size for memory, size in seen.items() if not memory.expired()))

    for module in trainer.meta_model.network.modules():
        module.register_forward_hook(count_living_weights)
    with mock.patch.object(WeightFiles, "read", autospec=True, side_effect=WeightFiles.read) as read:
        trainer.run(accept_changes=False)
    elements_read = sum(stop - start for _, _, start, stop in (call.args for call in read.call_args_list))
    return ranks.gather({"read": elements_read / total, "gathered": max(gathered) / total})


def test_a_rank_reads_its_slice_and_gathers_a_little_at_a_time(make_config, pytestconfig, tmp_path):
    model = tiny.save_masked_model(tmp_path / "model", num_hidden_layers=8)
    buckets = pytestconfig.rootpath / "tests/engine/nothing_gathered.json"  # sized for so small a model
    config = make_config(
        tmp_path / "run", f"model.name={model}", f"deepspeed={buckets}", "method.length_weight=0"
    )
    for share in run_job(
        Job(f"{__name__}:measure_on_rank", {"config": config.model_dump(mode="json")}), ranks=2
    ):
        assert 0.49 < share["read"] < 0.51
        assert 0 < share["gathered"] < 0.2
