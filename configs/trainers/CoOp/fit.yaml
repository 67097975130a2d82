# CoOp for `vlprompt fit`. All values are ours. With no random crops each image passes the image tower once, and a
# step costs the same at any batch size.

INPUT:
  TRANSFORMS: [center_crop, normalize]

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 65536

OPTIM:
  NAME: adam
  LR: 0.005
  WEIGHT_DECAY: 0
  MAX_EPOCH: 100
  WARMUP_EPOCH: 0

TRAINER:
  COOP:
    CTX_INIT: a photo of a
