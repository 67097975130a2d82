# POMP after pretraining, with CoOp's ImageNet schedule and the pretrained prompt's length. The choice is ours.
# INIT=FILE bash scripts/pomp/base2new.sh DATASET SEED

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 32

OPTIM:
  LR: 0.002
  MAX_EPOCH: 50

TRAINER:
  POMP:
    N_CTX: 16
