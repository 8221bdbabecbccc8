# A Llama of the shape of OLMo 2 1B (Team OLMo, 2025), for GPUs of 40 GB or more. As it stands it measures a cluster,
# on random tokens: see perf/tokens_per_second and perf/mfu. To pretrain, give it text, a tokenizer and more steps:
#   samestep run jobs/llama-1b.yaml 'data.train=corpus/*.txt' tokenizer=allenai/OLMo-2-0425-1B train.steps=100000
task: {type: causal_lm}
data:
  train: {format: synthetic, words: 100348, records: 1024, length: 4096}
  max_length: 4096
model:
  architecture: llama
  config:
    hidden_size: 2048
    num_hidden_layers: 16
    num_attention_heads: 16
    intermediate_size: 8192
    max_position_embeddings: 4096
batch: {tokens: 262144}
train: {steps: 50}
