# MaPLe, transfer from ImageNet. All values are published (arXiv 2210.03117).
# bash scripts/maple/xd.sh SEED

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 4

OPTIM:
  LR: 0.0026
  MAX_EPOCH: 2

TRAINER:
  MAPLE:
    N_CTX: 2
    PROMPT_DEPTH: 3
