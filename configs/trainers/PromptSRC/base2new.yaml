# PromptSRC, base-to-new. All values are published (arXiv 2307.06948).
# bash scripts/promptsrc/base2new.sh DATASET SEED

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 4

OPTIM:
  LR: 0.0025
  MAX_EPOCH: 20

TRAINER:
  PROMPTSRC:
    N_CTX_TEXT: 4
    N_CTX_VISION: 4
    PROMPT_DEPTH_TEXT: 9
    PROMPT_DEPTH_VISION: 9
    GPA_MEAN: 15
    GPA_STD: 1
