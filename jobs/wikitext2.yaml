# A small ModernBERT on WikiText-2 (Merity et al., 2016; CC BY-SA 3.0). Get the data with:
#   curl --create-dirs -o 'data/wikitext2/#1.txt' \
#     'https://raw.githubusercontent.com/pytorch/examples/main/word_language_model/data/wikitext-2/{train,valid}.txt'
task: {type: masked_lm}
data:
  train: data/wikitext2/train.txt
  valid: data/wikitext2/valid.txt
  max_length: 128
tokenizer: {train: wordpiece, size: 8192}
model:
  architecture: modernbert
  config: {hidden_size: 128, num_hidden_layers: 2, num_attention_heads: 2, intermediate_size: 384}
batch: {tokens: 4096}
train: {steps: 1000}
cluster: {workers: 2}
