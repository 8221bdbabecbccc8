name: experts
seed: 1
output: /stored/runs
task:
  type: causal_lm
  max_new_tokens: 64
data:
  train:
  - path: /stored/copies
    encoding: utf-8
    skip_malformed: 0
  max_length: 16
  overflow: split
  rotate: false
  cache: /stored/runs/.cache
tokenizer: /stored/vocab.txt
model:
  architecture: mixtral
  config:
    hidden_size: 8
    num_hidden_layers: 1
    num_attention_heads: 1
    intermediate_size: 8
    num_key_value_heads: 1
    num_local_experts: 2
    router_aux_loss_coef: 1.0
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
