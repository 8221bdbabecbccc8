# Measures a cluster with no data, as fairseq's dummy_mt does: a base-size transformer on random pairs
# of 30 and 30 tokens. The result is perf/tokens_per_second. Give it 4,096 tokens or more for each GPU.
task: {type: translation}
data:
  train: {format: synthetic, words: 49996, records: 100000, length: 30, target_length: 30}
model:
  architecture: mbart
  config:
    d_model: 512
    encoder_layers: 6
    decoder_layers: 6
    encoder_attention_heads: 8
    decoder_attention_heads: 8
    encoder_ffn_dim: 2048
    decoder_ffn_dim: 2048
batch: {tokens: 4096}
train: {steps: 20}
