# KgCoOp (arXiv 2303.13283). The official code's values for base-to-new and few-shot; their use for transfer is ours.
# bash scripts/kgcoop/base2new.sh DATASET SEED

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 128

OPTIM:
  LR: 0.002
  MAX_EPOCH: 100

PER_DATASET:
  dtd: {TRAINER.KGCOOP.TEMPLATE: "a photo of a {}, a type of texture."}
