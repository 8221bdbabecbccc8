# A tiny ModernBERT on Python's help topics. `make quickstart` writes the text and runs this job.
task: {type: masked_lm}
data:
  train: data/python-help.txt
  valid: 0.05
  max_length: 64
tokenizer: {train: wordpiece, size: 2048}
model:
  architecture: modernbert
  config: {hidden_size: 128, num_hidden_layers: 2, num_attention_heads: 2, intermediate_size: 256}
batch: {tokens: 2048}
train: {steps: 700, evaluate_every: 350}
