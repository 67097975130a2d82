# Deep VPT. Published for base-to-new and transfer by the MaPLe repository, whose paper says 4 tokens
# (arXiv 2210.03117). Its use for few-shot, and the variant, are ours.
# bash scripts/vpt/base2new.sh DATASET SEED

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 4

OPTIM:
  LR: 0.0025
  MAX_EPOCH: 5

TRAINER:
  VPT:
    N_CTX_VISION: 8
    PROMPT_DEPTH_VISION: 12

VARIANTS:
  shallow: {TRAINER.VPT.PROMPT_DEPTH_VISION: 1}
