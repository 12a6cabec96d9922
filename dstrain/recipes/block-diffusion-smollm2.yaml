# SmolLM2-135M becomes a block diffusion model, with blocks of 16. A CPU, or 1 GPU of 16 GiB.
#   dstrain submit block-diffusion-smollm2 --nodes 1 --gpus-per-node 1 --gpu-memory 16 --time 1:00:00
output: runs/block-diffusion-smollm2
model:
  name: HuggingFaceTB/SmolLM2-135M
method:
  name: diffusion
  mask_token: <empty_output>      # a special token that text never uses, so the embedding need not grow
  block_size: 16
data:
  train: data/train.jsonl         # prompts and responses, conversations, or plain text
  valid: data/valid.jsonl
train:
  epochs: 1
  batch_size: 32
  lr: 3.0e-4
  warmup_steps: 10
