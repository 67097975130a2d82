# CoOp, transfer from ImageNet. All values are published (arXiv 2203.05557).
# bash scripts/coop/xd.sh SEED

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 32

OPTIM:
  LR: 0.002
  MAX_EPOCH: 50

TRAINER:
  COOP:
    CTX_INIT: a photo of a
