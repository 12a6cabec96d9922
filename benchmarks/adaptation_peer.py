"""The peer in adaptation_speed.py: dllm's trainer, on the examples of dstrain's own steps.

python benchmarks/adaptation_peer.py CONFIG MICRO_BATCH STEPS.jsonl DLLM_CHECKOUT
"""

import sys

import torch
import transformers
from diffusion_peer import import_dllm
from peers import StepClock, single_rank_arguments
from torch.nn.utils.rnn import pad_sequence

from dstrain.config.loading import load_config
from dstrain.training.spec import build_run_spec


def main(config_path: str, micro_batch: int, steps_path: str, dllm: str) -> None:
    spec = build_run_spec(load_config(config_path))
    tokenizer, block_size = spec.method.architecture.tokenizer.stock, spec.method.settings.block_size
    steps = range(1, spec.schedule.steps + 1)
    examples = [example for step in steps for example in sorted(spec.step_source(step), key=len)]

    def collate(batch):
        ids = [torch.tensor(example.ids).long() for example in batch]
        padded = pad_sequence(ids, batch_first=True, padding_value=tokenizer.eos_token_id)
        maskable = pad_sequence([torch.tensor(example.answer) for example in batch], batch_first=True)
        real = pad_sequence([torch.ones_like(row) for row in ids], batch_first=True)
        return {"input_ids": padded, "attention_mask": real, "labels": padded.where(maskable, -100)}

    trainer_class, arguments_class = import_dllm(dllm, in_blocks=bool(block_size))
    own = {"block_size": block_size} if block_size else {}
    own |= {"train_sampling_strategy": "sequential", "eval_strategy": "no", "right_shift_logits": True}
    arguments = arguments_class(**single_rank_arguments(spec, micro_batch) | own)
    model = transformers.AutoModelForCausalLM.from_pretrained(spec.config.model.name, dtype=torch.float32)
    model.config.update({"is_causal": False, "use_cache": False})
    trainer = trainer_class(
        model=model, args=arguments, data_collator=collate, train_dataset=examples, processing_class=tokenizer
    )
    trainer.model_accepts_loss_kwargs = False  # so that it averages the micro-batches' losses
    StepClock(steps_path).attach(trainer, lambda inputs: int(inputs["attention_mask"].sum()))
    trainer.train()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
