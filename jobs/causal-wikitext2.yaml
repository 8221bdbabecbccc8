# A small Llama on WikiText-2 (Merity et al., 2016; CC BY-SA 3.0). wikitext2.yaml says how to get the data.
task: {type: causal_lm}
data:
  train: data/wikitext2/train.txt
  valid: data/wikitext2/valid.txt
  max_length: 128
tokenizer: {train: bpe, size: 8192}
model:
  architecture: llama
  config:
    hidden_size: 128
    num_hidden_layers: 2
    num_attention_heads: 2
    intermediate_size: 384
    tie_word_embeddings: true
batch: {tokens: 4096}
train: {steps: 600}
cluster: {workers: 2}
