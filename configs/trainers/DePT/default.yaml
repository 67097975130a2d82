# DePT on KgCoOp, or with --variant coop on CoOp (arXiv 2309.07439).
# The official code's values for base-to-new; their use for few-shot and transfer is ours.
# bash scripts/dept/base2new.sh DATASET SEED

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 4

OPTIM:
  LR: 0.0035
  MAX_EPOCH: 10

PER_DATASET:
  dtd: {TRAINER.DEPT.TEMPLATE: "a photo of a {}, a type of texture."}

VARIANTS:
  coop: {TRAINER.DEPT: {W: 0, N_CTX: 16, CTX_INIT: ""}}
