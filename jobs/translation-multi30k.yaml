# A small transformer on Multi30k, English to German (Elliott et al., 2016; for non-commercial
# research). Override data.train and data.valid for another pair of languages. Get the data with:
#   curl --create-dirs -o 'data/multi30k/#1.#2' \
#     'https://raw.githubusercontent.com/multi30k/dataset/master/data/task1/tok/{train,val,test_2016_flickr}.lc.norm.tok.{en,de}'
task:
  type: translation
  beam: 4
  bleu_tokenize: none  # This text is tokenized already. For raw text use 13a, the default.
data:
  train: {source: data/multi30k/train.en, target: data/multi30k/train.de}
  valid: {source: data/multi30k/val.en, target: data/multi30k/val.de}
tokenizer: {train: bpe, size: 8000}
model:
  architecture: mbart
  config:
    d_model: 256
    encoder_layers: 3
    decoder_layers: 3
    encoder_attention_heads: 4
    decoder_attention_heads: 4
    encoder_ffn_dim: 512
    decoder_ffn_dim: 512
    scale_embedding: true
batch: {examples: 96}
train: {epochs: 9, lr: 1e-3, evaluate_every: 1000}
cluster: {workers: 2}
