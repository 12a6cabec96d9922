# Qwen2.5-7B becomes a diffusion model by continued pretraining on plain text. 64 GPUs of 80 GiB.
#   dstrain submit diffusion-qwen2.5-7b --nodes 8 --gpus-per-node 8 --gpu-memory 80 --time 24:00:00
output: runs/diffusion-qwen2.5-7b
model:
  name: Qwen/Qwen2.5-7B
method:
  name: diffusion                 # add block_size: 32 for block diffusion
  canvas: 1                       # a document ends with one end token
data:
  train: data/text                # rows with `text`
  max_length: 2048
train:
  steps: 30000
  batch_tokens: 2097152
  micro_batch_tokens: 32768
  gradient_checkpointing: true
  lr: 2.0e-5
  warmup_steps: 500
  schedule: cosine
  precision: bf16
deepspeed: zero3
