# CLIP-LoRA. The official code's values for few-shot; their use for base-to-new and transfer is ours.
# bash scripts/cliplora/fewshot.sh DATASET SHOTS [SEED]

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 32
    DROP_LAST: false

OPTIM:
  NAME: adamw
  LR: 0.0002
  WEIGHT_DECAY: 0.01

TRAINER:
  CLIPLORA:
    RANK: 2
    N_ITERS: 500
