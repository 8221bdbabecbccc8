# GPT-2 124M (Radford et al., 2019) on GPUs, without dropout. As it stands it measures a cluster, on random
# tokens: see perf/tokens_per_second and perf/mfu. To pretrain, give it text, a tokenizer and more steps:
#   samestep run jobs/gpt2.yaml 'data.train=corpus/*.txt' tokenizer=openai-community/gpt2 train.steps=20000
task: {type: causal_lm}
data:
  train: {format: synthetic, words: 50253, records: 8192, length: 1024}
  max_length: 1024
model:
  architecture: gpt2
  config: {attn_pdrop: 0, embd_pdrop: 0, resid_pdrop: 0}
batch: {tokens: 524288}
train: {steps: 100}
