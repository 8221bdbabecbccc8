# BERT-base on a corpus prepared for Uni-Core: train.lmdb, valid.lmdb and dict.txt in data/unicore/.
# It is sized for GPUs.
task: {type: masked_lm, mask_prob: 0.15, leave_unmasked_prob: 0.1, random_token_prob: 0.1}
data:
  train: data/unicore/train.lmdb
  valid: data/unicore/valid.lmdb
  max_length: 512
tokenizer: data/unicore/dict.txt
model: {architecture: bert}
batch: {tokens: 65536}
train: {steps: 100000, lr: 1e-4, schedule: linear, checkpoint_every: 5000, evaluate_every: 5000}
