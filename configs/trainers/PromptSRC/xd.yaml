# PromptSRC, transfer from ImageNet. All values are published (arXiv 2307.06948): they are those of the official
# 20-epoch file. The official training script names a 5-epoch file, which its repository lacks.
# bash scripts/promptsrc/xd.sh SEED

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
    PROMPT_DEPTH_TEXT: 3
    PROMPT_DEPTH_VISION: 3
    GPA_MEAN: 6
    GPA_STD: 10
