# The baseline of prefix.yaml: the same examples and steps, with each task's definition alone.
output: runs/papers/definition
model: {name: google-t5/t5-small}
method: {name: sft, instructions: {random_reference: true}, decoding: {max_new_tokens: 32}}
data: {train: runs/papers/data/meta-train/*.json, first_per_task: 100, max_length: 256}
train: {steps: 400, batch_size: 2, lr: 3.0e-4, warmup_ratio: 0.07, precision: fp32}
deepspeed: zero3_resident
checkpoint: {keep: 1}
