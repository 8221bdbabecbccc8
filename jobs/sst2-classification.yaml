# MiniLM on SST-2 (Socher et al., 2013), as GLUE has it. Get the data with:
#   curl -O https://dl.fbaipublicfiles.com/glue/data/SST-2.zip && unzip SST-2.zip -d data
task: {type: classification}
data:
  train: data/SST-2/train.tsv
  valid: data/SST-2/dev.tsv
model: {pretrained: sentence-transformers/all-MiniLM-L6-v2}
batch: {examples: 32}
train: {epochs: 1}
