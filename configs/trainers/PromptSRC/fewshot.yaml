# PromptSRC, few-shot. All values are published (arXiv 2307.06948).
# bash scripts/promptsrc/fewshot.sh DATASET SHOTS [SEED]

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 4

OPTIM:
  LR: 0.0025
  MAX_EPOCH: 50

TRAINER:
  PROMPTSRC:
    N_CTX_TEXT: 4
    N_CTX_VISION: 4
    PROMPT_DEPTH_TEXT: 9
    PROMPT_DEPTH_VISION: 9
    GPA_MEAN: 30
    GPA_STD: 30

PER_DATASET:
  stanford_cars: &late {TRAINER.PROMPTSRC: {GPA_MEAN: 45, GPA_STD: 5}}
  oxford_flowers: *late
  fgvc_aircraft: *late
  dtd: *late
  eurosat: *late
