output: /tmp/dstrain-release/runs/bilevel
model:
  name: /tmp/dstrain-release/models/t5
  revision: null
  init: pretrained
  dropout: 0.0
  trim_vocab: false
  adapter: null
method:
  name: bilevel
  decoding:
    max_new_tokens: 4
    beams: 1
    temperature: 0.0
    top_p: 1.0
    top_k: 0
    seed: 0
  instruction: embedder
  parameterization: ic
  definition: null
  inner_steps: 2
  neumann_steps: 1
  neumann_gamma: 1.0e-05
  instruction_lr: null
  outer_batch_size: 2
  meta_test: paper
  prefix_length: 3
  latent_width: 512
  candidates: 32
  offer_blank: false
  attend_padding: true
  freeze: false
  chat_template: auto
data:
  columns:
    prompt: null
    input: null
    response: null
    system: null
    history: null
    messages: null
    task: null
    choices: null
    references: null
  template: null
  languages: null
  encoding: null
  delimiter: null
  header: null
  quoted: null
  skip_bad_rows: null
  first_per_task: null
  max_per_task: null
  train: /tmp/dstrain-release/tasks
  valid: null
  valid_fraction: 0.0
  seed: 0
  max_length: 64
  max_response_length: null
  overlong: truncate
  cache_dir: null
  workers: null
train:
  steps: 6
  epochs: null
  batch_size: 5
  batch_tokens: null
  micro_batch_tokens: 4096
  lr: 0.01
  schedule: linear
  warmup_steps: null
  warmup_ratio: null
  betas:
  - 0.9
  - 0.98
  eps: 1.0e-08
  weight_decay: 0.01
  max_grad_norm: 1.0
  seed: 0
  precision: fp32
  gradient_checkpointing: false
  stop_after: 3
  max_skipped_steps: 5
  timeout_minutes: 30.0
deepspeed: zero3
validation:
  every_steps: 500
  at_start: false
  max_examples: 2000
  samples: 4
  metrics:
  - bleu
  - chrf
  probes: 0
checkpoint:
  every_steps: null
  every_minutes: 30.0
  keep: 2
  keep_every: null
  keep_best: false
logging:
  every_seconds: 10.0
  tensorboard: false
  wandb: null
experts: null
