# RPP (arXiv 2409.06166). No recipe is public.
# The paper's: query, key and value prompts, and cross-entropy plus distillation from a larger CLIP.
# Ours: the two anchors (PromptSRC's L1 terms), clipping, the visual prompts' higher rate, the mean over epochs,
# the repeated crops, the corrected scores of unseen classes, and every value. See docs/rpp.md.
# bash scripts/rpp/base2new.sh DATASET SEED

INPUT:
  VIEWS: 3
  RRCROP_SCALE: [0.5, 1.0]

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
    IMAGE_LOSS_WEIGHT: 10
    VISION_LR_MULTIPLE: 10
    AVERAGED_SHARE: 0.5
    CORRECT_UNSEEN: true

VARIANTS:
  uncorrected: {TRAINER.RPP.CORRECT_UNSEEN: false}  # the prompts' own scores
  no_teacher: {TRAINER.RPP.KD_WEIGHT: 0}
  wide_crops:  # the usual crops, a stronger image anchor, one rate, no mean over epochs, and no correction
    INPUT.RRCROP_SCALE: [0.08, 1.0]
    TRAINER.RPP: {IMAGE_LOSS_WEIGHT: 40, VISION_LR_MULTIPLE: 1, AVERAGED_SHARE: 0, CORRECT_UNSEEN: false}
  paper:  # the paper's loss alone, on PromptSRC's schedule; with few classes it can collapse
    INPUT: {VIEWS: 0, RRCROP_SCALE: [0.08, 1.0]}
    OPTIM: {MAX_EPOCH: 20, WARMUP_EPOCH: 1, CLIP_GRAD_NORM: 0}
    TRAINER.RPP:
      {KD_WEIGHT: 1, TEMPERATURE: 4, TEXT_LOSS_WEIGHT: 0, IMAGE_LOSS_WEIGHT: 0, VISION_LR_MULTIPLE: 1, AVERAGED_SHARE: 0,
       CORRECT_UNSEEN: false}
