# English instructions only: eight tasks of Super-NaturalInstructions, and COPA.
output: runs/papers/cmlm
model: {name: FacebookAI/xlm-roberta-base, trim_vocab: true}
method: {name: cmlm}
data:
  train:
    - runs/papers/data/copa-train.jsonl
    - {path: runs/papers/data/seen-train.jsonl, first_per_task: 40}
  max_length: 128
train: {epochs: 2, batch_size: 16, lr: 5.0e-5, warmup_ratio: 0.1, precision: fp32}
deepspeed: zero3_resident
checkpoint: {keep: 1}
