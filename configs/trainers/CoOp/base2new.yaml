# CoOp, base-to-new. All values are published (arXiv 2203.05557).
# bash scripts/coop/base2new.sh DATASET SEED

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 32

OPTIM:
  LR: 0.002
  MAX_EPOCH: 200

TRAINER:
  COOP:
    CTX_INIT: a photo of a

PER_DATASET:
  imagenet: {OPTIM.MAX_EPOCH: 50}
