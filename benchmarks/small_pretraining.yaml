# One budget for every method, small enough for two cores: see docs/pretraining.md. All values are ours.

MODEL.BACKBONE.NAME: ViT-B/32
INPUT: {TRANSFORMS: [random_resized_crop, random_flip, randaugment2, normalize], VIEWS: 1}
DATALOADER.TRAIN_X.BATCH_SIZE: 10
OPTIM: {LR: 0.005, MAX_EPOCH: 3, WARMUP_EPOCH: 0}
TRAIN.VAL_FREQ: 1
TEST.SPLIT: val

TRAINER:
  IVLP: {N_CTX_TEXT: 4, N_CTX_VISION: 4, PROMPT_DEPTH_TEXT: 12, PROMPT_DEPTH_VISION: 12}
  RPP: {TEACHER: ViT-B/16}

VARIANTS:
  no_teacher: {TRAINER.RPP.KD_WEIGHT: 0}
