# A learned prefix before each task's definition. With method.freeze=true it stays random.
output: runs/papers/prefix
model: {name: google-t5/t5-small}
method:
  name: bilevel
  instruction: embedder
  parameterization: ic
  prefix_length: 16
  inner_steps: 10
  instruction_lr: 1.0e-2
  decoding: {max_new_tokens: 32}
data:
  train: [runs/papers/data/meta-train/*.json, runs/papers/data/meta-test/*.json]
  first_per_task: 100
  max_length: 256
train: {steps: 400, batch_size: 2, lr: 3.0e-4, warmup_ratio: 0.07, precision: fp32}
deepspeed: zero3_resident
checkpoint: {keep: 1}
