# ProGrad (arXiv 2205.14865). The official code's values for base-to-new, where it runs RN50 with 4 shots.
# Their use with ViT-B/16, with 16 shots and for transfer is ours.
# bash scripts/prograd/base2new.sh DATASET SEED

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 32

OPTIM:
  LR: 0.002
  MAX_EPOCH: 100

PER_DATASET:
  oxford_pets: {TRAINER.PROGRAD.TEMPLATE: "a type of pet, a photo of a {}."}
  oxford_flowers: {TRAINER.PROGRAD.TEMPLATE: "a type of flower, a photo of a {}."}
  food101: {TRAINER.PROGRAD.TEMPLATE: "a type of food, a photo of {}."}
  fgvc_aircraft: {TRAINER.PROGRAD.TEMPLATE: "a type of aircraft, a photo of a {}."}
  dtd: {TRAINER.PROGRAD.TEMPLATE: "a texture of {}."}
  eurosat: {TRAINER.PROGRAD.TEMPLATE: "a centered satellite photo of {}."}
  ucf101: {TRAINER.PROGRAD.TEMPLATE: "a photo of a person doing {}."}
