name: study/second
seed: 1
output: runs
task:
  type: classification
  labels:
  - '0'
  - '1'
  noise: 0.0
data:
  train:
  - path: b.csv
    encoding: utf-8
    skip_malformed: 0
  valid:
  - path: b.csv
    encoding: utf-8
    skip_malformed: 0
  max_length: 128
  overflow: keep_start
  rotate: false
  cache: runs/.cache
model:
  pretrained: runs/study/first/model
  config: {}
batch:
  tokens: 128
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
