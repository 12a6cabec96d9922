"""Set a `transformers.Trainer` up to match a dstrain config, and time its steps."""

import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from dstrain.distributed.devices import choose_precision
from dstrain.engine.ds_config import ds_config_for
from dstrain.training.spec import RunSpec


def single_rank_arguments(spec: RunSpec, micro_batch: int) -> dict:
    """Training arguments with dstrain's DeepSpeed config and optimiser, and examples grouped by length."""
    import deepspeed

    config, train = spec.config, spec.config.train
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", LOCAL_SIZE="1")
    backend = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(
        backend, f"file://{tempfile.mkdtemp()}/meeting", rank=0, world_size=1
    )
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(backend)

    precision = choose_precision(train.precision, device)
    width = spec.method.architecture.config.hidden_size
    ds_config = ds_config_for(config.deepspeed, train, precision, width)
    del ds_config["managed_gradient_accumulation"]  # the Trainer counts micro-batches itself
    ds_config.update(dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"))
    return {
        "output_dir": config.output,
        "deepspeed": ds_config,
        "bf16": precision == "bf16",
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": train.batch_size // micro_batch,
        "train_sampling_strategy": "group_by_length",
        "num_train_epochs": 1,
        "optim": "adamw_torch_fused",
        "learning_rate": train.lr,
        "adam_beta2": train.betas[1],
        "weight_decay": train.weight_decay,
        "max_grad_norm": train.max_grad_norm,
        "remove_unused_columns": False,
        "save_strategy": "no",
        "report_to": "none",
    }


class StepClock(transformers.TrainerCallback):
    """Writes a line for each optimiser step, with the fields that dstrain's metrics.jsonl has."""

    def __init__(self, path: str) -> None:
        self._path, self._tokens, self._started = Path(path), 0, 0.0
        self._path.write_text("")

    def attach(self, trainer: transformers.Trainer, count_tokens: Callable[[dict], int]) -> None:
        training_step = trainer.training_step

        def counting_step(model, inputs, *rest):
            assert trainer.deepspeed.zero_optimization_stage() == 3, "the peer must run on ZeRO-3 too"
            self._tokens += count_tokens(inputs)
            return training_step(model, inputs, *rest)

        trainer.training_step = counting_step
        trainer.add_callback(self)

    def on_step_begin(self, *args, **kwargs) -> None:
        self._tokens, self._started = 0, time.perf_counter()

    def on_step_end(self, *args, **kwargs) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        rate = self._tokens / (time.perf_counter() - self._started)
        with self._path.open("a") as file:
            file.write(json.dumps({"tokens": self._tokens, "tokens_per_s": rate}) + "\n")
