# TCP (arXiv 2311.18231). The official code's values for base-to-new; their use for few-shot and transfer is ours.
# bash scripts/tcp/base2new.sh DATASET SEED

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 32

OPTIM:
  NAME: adam
  LR: 0.002
  MAX_EPOCH: 50

PER_DATASET:
  oxford_pets: {TRAINER.TCP.ENDING: "{}, a type of pet."}
  stanford_cars: {TRAINER.TCP.ENDING: "{}, a type of car"}
  oxford_flowers: {TRAINER.TCP.ENDING: "{}, a type of flower."}
  food101: {TRAINER.TCP: {ENDING: "{}, a type of food.", TEMPLATE: "a photo of a {}, a type of food."}}
  fgvc_aircraft: {TRAINER.TCP: {ENDING: "{}, a type of aircraft.", TEMPLATE: "a photo of an aircraft {}."}}
  dtd: {TRAINER.TCP: {ENDING: "{} texture.", TEMPLATE: "a photo of a {}, a type of texture."}}
  ucf101: {TRAINER.TCP.ENDING: "person doing {}."}
