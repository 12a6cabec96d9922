# An expert for each task. With experts=null, the same adapter learns all the tasks at once.
output: runs/papers/experts
model: {name: google/flan-t5-small, adapter: {kind: bottleneck}}
method: {name: sft, decoding: {max_new_tokens: 16}}
data: {train: runs/papers/data/seen-train.jsonl}
train: {epochs: 2, batch_size: 8, lr: 3.0e-3, schedule: constant, precision: fp32}
deepspeed: zero3_resident
experts: {}
