# ProGrad, few-shot (arXiv 2205.14865). The official code's values, which it runs with RN50.
# Its LAMBDA is 1, but 0.8 with 8 and 16 shots of Flowers, DTD and EuroSAT. We treat unlisted datasets like these.
# bash scripts/prograd/fewshot.sh DATASET SHOTS [SEED]

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 32

OPTIM:
  LR: 0.002
  MAX_EPOCH: 200

PER_SHOTS:
  1: {OPTIM.MAX_EPOCH: 50}
  2: {OPTIM.MAX_EPOCH: 100}
  4: {OPTIM.MAX_EPOCH: 100}
  8: {TRAINER.PROGRAD.LAMBDA: 0.8}
  16: {TRAINER.PROGRAD.LAMBDA: 0.8}

PER_DATASET:
  imagenet: {TRAINER.PROGRAD.LAMBDA: 1}
  caltech101: {TRAINER.PROGRAD.LAMBDA: 1}
  stanford_cars: {TRAINER.PROGRAD.LAMBDA: 1}
  sun397: {TRAINER.PROGRAD.LAMBDA: 1}
  oxford_pets: {TRAINER.PROGRAD: {LAMBDA: 1, TEMPLATE: "a type of pet, a photo of a {}."}}
  food101: {TRAINER.PROGRAD: {LAMBDA: 1, TEMPLATE: "a type of food, a photo of {}."}}
  fgvc_aircraft: {TRAINER.PROGRAD: {LAMBDA: 1, TEMPLATE: "a type of aircraft, a photo of a {}."}}
  ucf101: {TRAINER.PROGRAD: {LAMBDA: 1, TEMPLATE: "a photo of a person doing {}."}}
  oxford_flowers: {TRAINER.PROGRAD.TEMPLATE: "a type of flower, a photo of a {}."}
  dtd: {TRAINER.PROGRAD.TEMPLATE: "a texture of {}."}
  eurosat: {TRAINER.PROGRAD.TEMPLATE: "a centered satellite photo of {}."}
