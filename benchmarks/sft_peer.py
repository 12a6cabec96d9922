"""The peers in sft_speed.py: TRL's `SFTTrainer` for a causal model, and `Seq2SeqTrainer` for T5.

python benchmarks/sft_peer.py CONFIG SETTING STEPS.jsonl
"""

import sys

import datasets
import numpy as np
import transformers
from peers import StepClock, single_rank_arguments

from dstrain.config.loading import load_config
from dstrain.training.spec import build_run_spec

DEFAULT_MICRO_BATCH = 8


def main(config_path: str, setting: str, steps_path: str) -> None:
    # On a CPU the Trainer allows bf16 only with `use_cpu`, which would turn DeepSpeed off.
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    spec = build_run_spec(load_config(config_path))
    examples = [spec.train[index] for index in range(len(spec.train))]
    style, _, size = setting.partition(":")
    arguments = single_rank_arguments(spec, int(size or DEFAULT_MICRO_BATCH))
    arguments["max_steps"] = spec.schedule.steps
    # The rows come in the order that length grouping gives them in the whole data set.
    arguments["train_sampling_strategy"] = "sequential" if style == "grouped" else "random"
    if spec.method.architecture.family == "causal":
        trainer, count_tokens = sft_trainer(spec, examples, style, arguments)
    else:
        trainer, count_tokens = seq2seq_trainer(spec, examples, arguments)
    StepClock(steps_path).attach(trainer, count_tokens)
    trainer.train()


def sft_trainer(spec, examples, style, arguments):
    import trl

    if style != "default":
        arguments["activation_checkpointing"] = False
    if style == "padding_free":
        arguments |= {"padding_free": True, "max_length": None}
    if style == "packed":  # rows of max_length, and as many tokens in a step as the others have
        row_length = spec.method.max_length
        rows_in_step = np.mean([len(e) for e in examples]) * spec.config.train.batch_size / row_length
        micro_batches = max(1, round(rows_in_step / arguments["per_device_train_batch_size"]))
        arguments |= {"packing": True, "max_length": row_length, "gradient_accumulation_steps": micro_batches}
    rows = [
        {"input_ids": e.ids.tolist(), "labels": np.where(e.answer, e.ids, -100).tolist()} for e in examples
    ]
    trainer = trl.SFTTrainer(
        model=spec.config.model.name,
        args=trl.SFTConfig(**arguments),
        train_dataset=datasets.Dataset.from_list(rows),
    )

    def count_tokens(inputs):
        if "attention_mask" in inputs:
            return int(inputs["attention_mask"].sum())
        # Without a mask, positions start again at each example, and are 0 in padding.
        later = inputs["position_ids"] > 0
        return int(later.sum() + (~later[:, :-1] & later[:, 1:]).sum())

    return trainer, count_tokens


def seq2seq_trainer(spec, examples, arguments):
    rows = [{"input_ids": e.ids[~e.answer].tolist(), "labels": e.ids[e.answer].tolist()} for e in examples]
    training_arguments = transformers.Seq2SeqTrainingArguments(**arguments)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(spec.config.model.name)
    collate = transformers.DataCollatorForSeq2Seq(spec.method.architecture.tokenizer.stock, model)
    trainer = transformers.Seq2SeqTrainer(
        model, training_arguments, collate, datasets.Dataset.from_list(rows)
    )
    return trainer, lambda inputs: int(inputs["attention_mask"].sum() + (inputs["labels"] >= 0).sum())


if __name__ == "__main__":
    main(*sys.argv[1:])
