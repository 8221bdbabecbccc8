name: stopped
seed: 1
output: runs
task:
  type: masked_lm
  mask_prob: 0.15
  leave_unmasked_prob: 0.1
  random_token_prob: 0.1
  whole_word: false
data:
  train:
  - path: a.txt
    detect_conventions: true
    encoding: utf-8
    special_tokens: markers
    class_labels: names
    underscored: false
    skip_malformed: 0
    weight: 3.0
  - path: b.csv
    detect_conventions: true
    encoding: utf-8
    special_tokens: markers
    class_labels: names
    underscored: false
    skip_malformed: 0
    weight: 1.0
  max_length: 128
  overflow: split
  split_by: normalized
  rotate: false
  cache: runs/.cache
tokenizer: vocab.txt
model:
  architecture: modernbert
  config:
    hidden_size: 8
    num_hidden_layers: 1
    num_attention_heads: 1
    intermediate_size: 8
batch:
  tokens: 128
train:
  steps: 8
  optimizer: adamw
  lr: 0.003
  betas:
  - 0.9
  - 0.98
  weight_decay: 0.01
  clip: 1.0
  aux_loss: true
  schedule: wsd
  warmup_steps: 4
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
