# ESM-2 (650M) as a diffusion model of protein sequences. 4 GPUs of 40 GiB.
#   dstrain submit diffusion-esm2 --nodes 1 --gpus-per-node 4 --gpu-memory 40 --time 24:00:00
output: runs/diffusion-esm2
model:
  name: facebook/esm2_t33_650M_UR50D  # esm2_t6_8M_UR50D trains on a CPU
method:
  name: diffusion
  canvas: 1                       # no length head and no padding: ask for a length with --length
  decoding: {temperature: 1.0}
data:
  train: data/proteins.jsonl      # {"text": "MKTAYIAKQR..."}
  valid_fraction: 0.001
  max_length: 1024
train:
  steps: 100000
  batch_tokens: 262144
  micro_batch_tokens: 8192
  lr: 4.0e-5
  warmup_steps: 2000
  precision: bf16
deepspeed: zero3_resident
