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
    detect_conventions: true
    encoding: utf-8
    special_tokens: markers
    class_labels: names
    underscored: false
    skip_malformed: 0
  valid:
  - path: b.csv
    detect_conventions: true
    encoding: utf-8
    special_tokens: markers
    class_labels: names
    underscored: false
    skip_malformed: 0
  max_length: 128
  overflow: keep_start
  split_by: normalized
  rotate: false
  cache: runs/.cache
model:
  pretrained: runs/study/first/model
  config: {}
batch:
  tokens: 128
train:
  steps: 8
  optimizer: adamw
  lr: 0.0003
  betas:
  - 0.9
  - 0.98
  weight_decay: 0.01
  clip: 1.0
  aux_loss: true
  schedule: wsd
  warmup_steps: 0
  stop_on_divergence: true
  precision: fp32
  activation_checkpointing: false
  checkpoint_every: 4
  keep_checkpoints: 1
  keep_steps: []
  evaluate_every: 500
  evaluate_examples: all
cluster:
  workers: 0
  sharding: ddp
  retries: 3
  wait: 900
  timeout: 1800
tracking:
  experiment: samestep
  log_model: true
