# RPP (arXiv 2409.06166). No recipe is public, so all values are ours; the schedule is PromptSRC's.
# The temperature was chosen on Caltech101's validation images: see docs/reproduction.md.
# bash scripts/rpp/base2new.sh DATASET SEED

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 4

OPTIM:
  LR: 0.0025
  MAX_EPOCH: 20

TRAINER:
  RPP:
    N_CTX_TEXT: 4
    N_CTX_VISION: 4
    PROMPT_DEPTH_TEXT: 12
    PROMPT_DEPTH_VISION: 12
    TEACHER: ViT-L/14
    KD_WEIGHT: 1
    TEMPERATURE: 4

VARIANTS:
  no_teacher: {TRAINER.RPP.KD_WEIGHT: 0}
