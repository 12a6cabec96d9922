# Instruction tuning of LLaDA-8B, which is a diffusion model already. 8 GPUs of 80 GiB.
#   dstrain submit tune-llada-8b --nodes 1 --gpus-per-node 8 --gpu-memory 80 --time 24:00:00
output: runs/tune-llada-8b
model:
  name: GSAI-ML/LLaDA-8B-Instruct
method:
  name: diffusion                 # the mask token and the absence of a shift come from the model
  canvas: 64
  decoding: {max_new_tokens: 256, block_size: 32}
data:
  train: data/instructions.jsonl  # conversations, or prompts and responses
  max_length: 4096
train:
  epochs: 3
  batch_size: 256
  micro_batch_tokens: 16384
  gradient_checkpointing: true
  lr: 2.5e-5
  warmup_steps: 50
  weight_decay: 0.1
  precision: bf16
deepspeed: zero3
