"""Refuse what `train` or `experts train` would refuse, without ranks and without fetching weights."""

from pathlib import Path

import torch

from dstrain.config.schema import Config, ModelConfig
from dstrain.distributed.devices import choose_precision
from dstrain.engine.ds_config import ZeroSettings, read_ds_config
from dstrain.engine.zero import check_ds_config
from dstrain.experts.embedder import Embedder
from dstrain.experts.library import library_at
from dstrain.experts.specs import ExpertSpecs
from dstrain.extras import require
from dstrain.models.hf.weight_files import WeightFiles
from dstrain.runs.base_model import base_files
from dstrain.training.checks import check_output, checked_run, for_expert
from dstrain.training.spec import RunSpec


def checked_spec(config: Config, ranks: int, accept_changes: bool) -> RunSpec:
    """Return the spec of a config that could train on `ranks` ranks with this machine's kind of device."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    precision = choose_precision(config.train.precision, device)
    if config.experts or library_at(config.output).exists():
        require("retrieval", "A library of experts")
        read_ds_config(config.deepspeed, config.train, precision)  # refused before the data is tokenised
        specs = ExpertSpecs(config)
        run = checked_run(config, precision, specs.whole, open_files=local_files)
        if run.record.base and specs.library.exists():
            specs.library.check_base(run.record.base, config.model.name)
        if (embedder := specs.settings.embedder) and _is_local(embedder):
            Embedder.of(specs.library, embedder)
        for name in specs.pending(accept_changes, fetch=False):
            if not accept_changes:  # with it, an expert that cannot go on begins again
                check_output(for_expert(run, specs.spec(name)), accept_changes)
    else:
        run = checked_run(config, precision, open_files=local_files)
        check_output(run, accept_changes)
    ZeroSettings.of(run.ds_config, ranks)
    if Path(config.deepspeed).expanduser().is_file():  # the shipped ones are not worth DeepSpeed's import
        check_ds_config(run.ds_config, device)
    return run.spec


def _is_local(name: str) -> bool:
    return name.startswith((".", "/", "~")) or Path(name).exists()


def local_files(model: ModelConfig) -> WeightFiles | None:
    """Open the weight files of a model that is a local folder with such files. Their shapes get checked."""
    folder = Path(model.name).expanduser()
    has_weights = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return base_files(model) if has_weights else None
