# ModernBERT-base (Warner et al., 2024) on GPUs. As it stands it measures a cluster, on random tokens:
# see perf/tokens_per_second and perf/mfu. To pretrain, give it text, a tokenizer and more steps:
#   samestep run jobs/modernbert-base.yaml 'data.train=corpus/*.txt' \
#     tokenizer=answerdotai/ModernBERT-base train.steps=20000
task: {type: masked_lm, mask_prob: 0.3}
data:
  train: {format: synthetic, words: 50364, records: 8192, length: 1024}
  max_length: 1024
model: {architecture: modernbert}
batch: {tokens: 524288}
train: {steps: 100}
