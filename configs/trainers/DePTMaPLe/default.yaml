# DePT on MaPLe (arXiv 2309.07439). The official code's values for base-to-new; their use elsewhere is ours.
# bash scripts/deptmaple/base2new.sh DATASET SEED

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 4

OPTIM:
  LR: 0.0035
  MAX_EPOCH: 10
