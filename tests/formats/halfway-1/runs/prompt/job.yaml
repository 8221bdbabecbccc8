name: prompt
seed: 1
output: /stored/runs
task:
  type: prompt
  template: '{text} {mask}'
  verbalizer:
    '0':
    - a
    '1':
    - b
  freeze_backbone: false
data:
  train:
  - path: /stored/labels.csv
    encoding: utf-8
    skip_malformed: 0
  valid: 0.3
  max_length: 16
  overflow: keep_start
  rotate: false
  cache: /stored/runs/.cache
tokenizer: /stored/vocab.txt
model:
  architecture: bert
  config:
    hidden_size: 8
    num_hidden_layers: 1
    num_attention_heads: 1
    intermediate_size: 8
    max_position_embeddings: 32
batch:
  examples: 8
  micro_tokens: 8192
train:
  steps: 8
  optimizer: adamw
  lr: 0.0006
  betas:
  - 0.9
  - 0.98
  weight_decay: 0.01
  clip: 1.0
  schedule: wsd
  warmup_steps: 4
  precision: fp32
  activation_checkpointing: false
  checkpoint_every: 4
  keep_checkpoints: 1
  keep_steps: []
  evaluate_every: 500
cluster:
  workers: 0
  sharding: ddp
  retries: 3
  wait: 900
  timeout: 1800
tracking:
  experiment: samestep
