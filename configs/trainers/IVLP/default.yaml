# IVLP. Published for base-to-new by the PromptSRC repository (arXiv 2307.06948); its use for few-shot and transfer
# is ours. The MaPLe repository's IVLP is another recipe: 2 + 2 tokens, depth 12, rate 0.0035 and 5 epochs.
# bash scripts/ivlp/base2new.sh DATASET SEED

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 4

OPTIM:
  LR: 0.0025
  MAX_EPOCH: 20

TRAINER:
  IVLP:
    N_CTX_TEXT: 4
    N_CTX_VISION: 4
    PROMPT_DEPTH_TEXT: 9
    PROMPT_DEPTH_VISION: 9
