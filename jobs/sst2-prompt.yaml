# RoBERTa tuned through a prompt on 16 examples of each label of SST-2 (Socher et al., 2013; the split
# is that of Gao et al., 2021). With train.steps=0 it is zero-shot. Get the data with:
#   curl -O https://dl.fbaipublicfiles.com/glue/data/SST-2.zip && unzip SST-2.zip -d data
#   curl -o data/SST-2/16-shot.tsv \
#     https://raw.githubusercontent.com/mingkaid/rl-prompt/main/examples/few-shot-classification/data/16-shot/sst-2/16-42/train.tsv
task:
  type: prompt
  template: "{sentence} It was {mask}."
  verbalizer: {0: terrible, 1: great}
data:
  train: data/SST-2/16-shot.tsv
  valid: data/SST-2/dev.tsv
model: {pretrained: FacebookAI/roberta-base}
batch: {examples: 8}
train: {epochs: 20}
