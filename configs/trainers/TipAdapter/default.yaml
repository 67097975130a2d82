# Tip-Adapter, few-shot (arXiv 2207.09519). All values are the official code's, which runs RN50.
# Datasets that are not listed get ImageNet's ALPHA and ranges, by our choice.
# bash scripts/tipadapter/fewshot.sh DATASET SHOTS [SEED]

INPUT:
  RRCROP_SCALE: [0.5, 1.0]

PER_DATASET:
  imagenet: {TRAINER.TIPADAPTER: {ALPHA: 1.17, MAX_ALPHA: 3, MAX_BETA: 7, TEMPLATES: clip7}}
  caltech101: {TRAINER.TIPADAPTER: {ALPHA: 3, MAX_ALPHA: 5, MAX_BETA: 12}}
  oxford_pets: {TRAINER.TIPADAPTER: {ALPHA: 1.17, MAX_ALPHA: 3, MAX_BETA: 7}}
  stanford_cars: {TRAINER.TIPADAPTER: {ALPHA: 3, MAX_ALPHA: 10, MAX_BETA: 20}}
  oxford_flowers: {TRAINER.TIPADAPTER: {ALPHA: 10, MAX_ALPHA: 50, MAX_BETA: 50}}
  food101: {TRAINER.TIPADAPTER: {ALPHA: 1.17, MAX_ALPHA: 10, MAX_BETA: 10}}
  fgvc_aircraft: {TRAINER.TIPADAPTER: {ALPHA: 5, MAX_ALPHA: 30, MAX_BETA: 30}}
  sun397: {TRAINER.TIPADAPTER: {ALPHA: 1.17, MAX_ALPHA: 10, MAX_BETA: 12}}
  dtd: {TRAINER.TIPADAPTER: {ALPHA: 2, MAX_ALPHA: 13, MAX_BETA: 13}}
  eurosat: {TRAINER.TIPADAPTER: {ALPHA: 2, MAX_ALPHA: 10, MAX_BETA: 12}}
  ucf101: {TRAINER.TIPADAPTER: {ALPHA: 3, MAX_ALPHA: 3, MAX_BETA: 7}}
