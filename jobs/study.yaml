# Does pretraining help? A small ModernBERT is pretrained on WikiText-2, and then learns SST-2 with
# three seeds, beside the same model with fresh weights. wikitext2.yaml and sst2-classification.yaml
# say how to get the data, and whose it is.
data: {max_length: 128}
model:
  architecture: modernbert
  config: {hidden_size: 128, num_hidden_layers: 2, num_attention_heads: 2, intermediate_size: 384}
stages:
  - name: pretrain
    task: {type: masked_lm}
    data: {train: data/wikitext2/train.txt, valid: data/wikitext2/valid.txt}
    tokenizer: {train: wordpiece, size: 8192}
    batch: {tokens: 4096}
    train: {steps: 2000, evaluate_every: 250, evaluate_examples: 256}

  - name: pretrained
    model: {pretrained: pretrain}
    tracking: {register: sst2}
    <<: &sst2
      task: {type: classification}
      data: {train: data/SST-2/train.tsv, valid: data/SST-2/dev.tsv}
      batch: {examples: 64}
      train: {epochs: 2, lr: 5e-4, warmup_steps: 100, evaluate_every: 250}
      sweep: {seed: [1, 2, 3]}

  - name: fresh
    tokenizer: pretrain
    <<: *sst2
