# RPP, pretraining (arXiv 2409.06166). No recipe is public.
# The paper's: query, key and value prompts, and cross-entropy plus distillation over POMP's sampled classes.
# Ours: the two anchors (PromptSRC's L1 terms), clipping, and every value; the schedule is POMP's. See docs/rpp.md.
# bash scripts/rpp/pretrain.sh DATASET SEED

INPUT:
  TRANSFORMS: [random_resized_crop, random_flip, randaugment2, normalize]

DATALOADER:
  K_TRANSFORMS: 4
  TRAIN_X:
    BATCH_SIZE: 256

OPTIM:
  LR: 0.002
  MAX_EPOCH: 20
  CLIP_GRAD_NORM: 5

TRAINER:
  RPP:
    N_CTX_TEXT: 4
    N_CTX_VISION: 4
    PROMPT_DEPTH_TEXT: 12
    PROMPT_DEPTH_VISION: 12
    TEACHER: ViT-L/14
    KD_WEIGHT: 1
    TEMPERATURE: 1
    TEXT_LOSS_WEIGHT: 25
    IMAGE_LOSS_WEIGHT: 10
    UPDATE_CLASS_NUM: 1000

VARIANTS:
  no_teacher: {TRAINER.RPP.KD_WEIGHT: 0}
  exact: {TRAINER.RPP.EPT: false}  # every class at every step
  paper: {OPTIM.CLIP_GRAD_NORM: 0, TRAINER.RPP.TEXT_LOSS_WEIGHT: 0, TRAINER.RPP.IMAGE_LOSS_WEIGHT: 0}  # its loss alone
