# MMRL, transfer from ImageNet. All values are the official code's (arXiv 2503.08497).
# bash scripts/mmrl/xd.sh SEED

INPUT:
  RRCROP_SCALE: [0.5, 1.0]

OPTIM:
  NAME: adamw
  LR: 0.001
  MAX_EPOCH: 1
  WARMUP_EPOCH: 0

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 32

TRAINER:
  MMRL:
    REG_WEIGHT: 0.2  # the official script's, which wins over its value for ImageNet
