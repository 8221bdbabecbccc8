# A small ALBERT on client data in MindSpore's form, pooled: vocab.txt, and a file of <<<label>>>text
# records for each client in train/ and valid/, all in data/clients/.
task: {type: classification, noise: 0.15}
data:
  train: {path: data/clients/train, format: tagged}
  valid: {path: data/clients/valid, format: tagged}
  max_length: 32
  overflow: cyclic
tokenizer: data/clients/vocab.txt
model:
  architecture: albert
  config:
    embedding_size: 128
    hidden_size: 312
    num_hidden_layers: 4
    num_attention_heads: 12
    intermediate_size: 1248
batch: {examples: 16}
train: {epochs: 10, lr: 1e-4, keep_best: accuracy}
