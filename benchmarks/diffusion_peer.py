"""The peer in diffusion_speed.py: the same run as a user of `transformers.Trainer` would write it.

python benchmarks/diffusion_peer.py CONFIG MICRO_BATCH STEPS.jsonl [DLLM_CHECKOUT]
"""

import sys
import types
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from peers import StepClock, single_rank_arguments
from torch.nn.utils.rnn import pad_sequence

from dstrain.config.loading import load_config
from dstrain.training.spec import build_run_spec

TIMESTEPS = 50


class DiffusionTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        ids, maskable = inputs["input_ids"], inputs["labels"] != -100
        time = torch.randint(1, TIMESTEPS + 1, (len(ids), 1), device=ids.device)
        masked = maskable & (torch.rand(ids.shape, device=ids.device) < time / TIMESTEPS)
        noised = ids.masked_fill(masked, self.processing_class.mask_token_id)
        logits = model(input_ids=noised, attention_mask=inputs["attention_mask"]).logits
        weights = ((TIMESTEPS - time + 1) / maskable.sum(1, keepdim=True)).expand_as(ids)
        losses = F.cross_entropy(logits[masked].float(), ids[masked], reduction="none")
        return (losses * weights[masked]).sum() / len(ids)


def import_dllm(checkout: str, in_blocks: bool = False) -> tuple[type, type]:
    """Its trainer alone. The rest of dllm needs transformers 4, and the two must share their versions."""
    for package in ("dllm", "dllm.core", "dllm.core.trainers", "dllm.utils"):
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [str(Path(checkout, *package.split(".")))]
    from dllm.core.trainers.bd3lm import BD3LMConfig, BD3LMTrainer
    from dllm.core.trainers.mdlm import MDLMConfig, MDLMTrainer

    MDLMConfig.group_by_length = False  # transformers 5 has renamed it
    return (BD3LMTrainer, BD3LMConfig) if in_blocks else (MDLMTrainer, MDLMConfig)


def main(config_path: str, micro_batch: int, steps_path: str, dllm: str | None = None) -> None:
    spec = build_run_spec(load_config(config_path))
    tokenizer = spec.method.architecture.tokenizer.stock
    examples = [spec.train[index] for index in range(len(spec.train))]
    rows = [{"input_ids": example.ids.tolist(), "maskable": example.answer.tolist()} for example in examples]

    def collate(batch):
        ids = [torch.tensor(row["input_ids"]) for row in batch]
        padded = pad_sequence(ids, batch_first=True, padding_value=tokenizer.pad_token_id)
        maskable = pad_sequence([torch.tensor(row["maskable"]) for row in batch], batch_first=True)
        return {
            "input_ids": padded,
            "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
            "labels": padded.where(maskable, -100),
        }

    trainer_class, arguments_class = (
        import_dllm(dllm) if dllm else (DiffusionTrainer, transformers.TrainingArguments)
    )
    in_file_order = {"train_sampling_strategy": "sequential"}  # the file is grouped by length already
    arguments = arguments_class(
        **single_rank_arguments(spec, micro_batch) | in_file_order, eval_strategy="no"
    )
    model = transformers.AutoModelForMaskedLM.from_pretrained(spec.config.model.name)
    trainer = trainer_class(
        model=model, args=arguments, data_collator=collate, train_dataset=rows, processing_class=tokenizer
    )
    trainer.model_accepts_loss_kwargs = False  # so that it averages the micro-batches' losses
    StepClock(steps_path).attach(trainer, lambda inputs: int(inputs["attention_mask"].sum()))
    trainer.train()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
