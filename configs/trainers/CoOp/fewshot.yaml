# CoOp, few-shot. All values are published (arXiv 2109.01134).
# bash scripts/coop/fewshot.sh DATASET SHOTS [SEED]

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 32

OPTIM:
  LR: 0.002
  MAX_EPOCH: 200

TRAINER:
  COOP:
    N_CTX: 16

PER_SHOTS:
  1: {OPTIM.MAX_EPOCH: 50}
  2: {OPTIM.MAX_EPOCH: 100}
  4: {OPTIM.MAX_EPOCH: 100}

PER_DATASET:
  imagenet: {OPTIM.MAX_EPOCH: 50}

VARIANTS:
  middle: {TRAINER.COOP.CLASS_TOKEN_POSITION: middle}
  front: {TRAINER.COOP.CLASS_TOKEN_POSITION: front}
  csc: {TRAINER.COOP.CSC: true}
