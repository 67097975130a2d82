# TaskRes, few-shot (arXiv 2211.10277). All values are the official code's, which runs RN50, and ViT-B/16 on ImageNet.
# bash scripts/taskres/fewshot.sh DATASET SHOTS [SEED]

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 256

OPTIM:
  NAME: adam
  LR: 0.002
  MAX_EPOCH: 200

PER_SHOTS:
  1: {OPTIM.MAX_EPOCH: 100}
  2: {OPTIM.MAX_EPOCH: 100}
  4: {OPTIM.MAX_EPOCH: 100}

PER_DATASET:
  imagenet: {OPTIM.LR: 0.0002, TRAINER.TASKRES.ENSEMBLE: true}
  oxford_flowers: {TRAINER.TASKRES.RESIDUAL_SCALE: 1}
