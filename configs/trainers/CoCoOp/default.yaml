# CoCoOp. Published for base-to-new and transfer (arXiv 2203.05557); its use for few-shot is ours.
# bash scripts/cocoop/base2new.sh DATASET SEED

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 1

OPTIM:
  LR: 0.002
  MAX_EPOCH: 10

TRAINER:
  COCOOP:
    N_CTX: 4
    CTX_INIT: a photo of a
