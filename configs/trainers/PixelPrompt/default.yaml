# Pixel prompts (arXiv 2203.17274). The official code's values, which it runs with ViT-B/32 on all of CIFAR-100.
# Their use with few shots, in every protocol, is ours: with up to 256 images, all of training is then the warm-up.
# bash scripts/pixelprompt/fewshot.sh DATASET SHOTS [SEED]

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 256
    DROP_LAST: false

INPUT:
  TRANSFORMS: [center_crop, normalize]

OPTIM:
  LR: 40
  WEIGHT_DECAY: 0
  MAX_EPOCH: 1000
