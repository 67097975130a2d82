# RPP on the embedded dataset, in a few minutes on two cores. All values are ours.
# With no random crops the teacher sees each image once.
# bash scripts/rpp/base2new.sh shapes 1

MODEL:
  BACKBONE:
    NAME: ViT-B/32

INPUT:
  TRANSFORMS: [center_crop, normalize]

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 4

OPTIM:
  LR: 0.0025
  MAX_EPOCH: 2
  WARMUP_EPOCH: 0

TRAINER:
  RPP:
    TEACHER: ViT-B/16
