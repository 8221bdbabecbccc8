# PaddleNLP's LSTM on IWSLT15, English to Vietnamese (Luong and Manning, 2015; CC BY-NC-ND 3.0). It is
# sized for a GPU. PaddleNLP publishes 24.33 BLEU on tst2013, which has not been reproduced. Get the data with:
#   curl --create-dirs -o 'data/iwslt15/#1.#2' \
#     'https://nlp.stanford.edu/projects/nmt/data/iwslt15.en-vi/{train,tst2012,tst2013,vocab}.{en,vi}'
task: {type: translation, beam: 10, label_smoothing: 0, bleu_tokenize: none}
data:
  train: {source: data/iwslt15/train.en, target: data/iwslt15/train.vi}
  valid: {source: data/iwslt15/tst2012.en, target: data/iwslt15/tst2012.vi}
  max_length: 52  # 50 words, between <s> and </s>
tokenizer: {source: data/iwslt15/vocab.en, target: data/iwslt15/vocab.vi}
model: {architecture: lstm}
batch: {examples: 128}
train: {epochs: 12, lr: 1e-3, evaluate_every: 1000, keep_best: bleu}
