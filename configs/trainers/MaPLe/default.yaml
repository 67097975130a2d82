# MaPLe. Published for base-to-new (arXiv 2210.03117); its use for few-shot is ours.
# bash scripts/maple/base2new.sh DATASET SEED

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 4

OPTIM:
  LR: 0.0035
  MAX_EPOCH: 5

TRAINER:
  MAPLE:
    N_CTX: 2
    PROMPT_DEPTH: 9
