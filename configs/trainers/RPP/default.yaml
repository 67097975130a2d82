# RPP (arXiv 2409.06166). No recipe is public.
# The paper's: query, key and value prompts, and cross-entropy plus distillation from a larger CLIP.
# Ours: the two anchors (PromptSRC's L1 terms), clipping, the repeated crops, and every value. See docs/rpp.md.
# bash scripts/rpp/base2new.sh DATASET SEED

INPUT:
  VIEWS: 3

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 4

OPTIM:
  LR: 0.0025
  MAX_EPOCH: 10
  WARMUP_EPOCH: 0
  CLIP_GRAD_NORM: 5

TRAINER:
  RPP:
    N_CTX_TEXT: 4
    N_CTX_VISION: 4
    PROMPT_DEPTH_TEXT: 12
    PROMPT_DEPTH_VISION: 12
    TEACHER: ViT-L/14
    KD_WEIGHT: 0.1
    TEMPERATURE: 1
    TEXT_LOSS_WEIGHT: 25
    IMAGE_LOSS_WEIGHT: 40

VARIANTS:
  no_teacher: {TRAINER.RPP.KD_WEIGHT: 0}
  paper:  # the paper's loss alone, on PromptSRC's schedule; with few classes it can collapse
    INPUT.VIEWS: 0
    OPTIM: {MAX_EPOCH: 20, WARMUP_EPOCH: 1, CLIP_GRAD_NORM: 0}
    TRAINER.RPP: {KD_WEIGHT: 1, TEMPERATURE: 4, TEXT_LOSS_WEIGHT: 0, IMAGE_LOSS_WEIGHT: 0}
