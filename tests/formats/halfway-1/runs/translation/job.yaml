name: translation
seed: 1
output: /stored/runs
task:
  type: translation
  beam: 1
  length_penalty: 1.0
  label_smoothing: 0.1
  prefix: ''
  bleu_tokenize: 13a
data:
  train:
  - encoding: utf-8
    source: /stored/pieces.en
    target: /stored/pieces.de
    skip_malformed: 0
  valid:
  - encoding: utf-8
    source: /stored/pieces.en
    target: /stored/pieces.de
    skip_malformed: 0
  max_length: 16
  overflow: skip
  rotate: false
  cache: /stored/runs/.cache
tokenizer: /stored/dict.txt
model:
  architecture: lstm
  config:
    hidden_size: 8
    num_hidden_layers: 1
batch:
  examples: 8
  micro_tokens: 8192
train:
  steps: 8
  optimizer: adamw
  lr: 0.003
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
