name: causal
seed: 1
output: /stored/runs
task:
  type: causal_lm
  max_new_tokens: 64
data:
  train:
  - path: /stored/chats.jsonl
    encoding: utf-8
    skip_malformed: 0
  valid:
  - path: /stored/chats.jsonl
    encoding: utf-8
    skip_malformed: 0
  max_length: 16
  overflow: split
  rotate: false
  cache: /stored/runs/.cache
model:
  pretrained: /stored/base
  config: {}
batch:
  examples: 8
  micro_tokens: 8192
train:
  steps: 8
  optimizer: adamw
  lr: 0.0003
  betas:
  - 0.9
  - 0.98
  weight_decay: 0.01
  clip: 1.0
  schedule: wsd
  warmup_steps: 0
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
