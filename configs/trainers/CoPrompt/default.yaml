# CoPrompt (arXiv 2306.01195). The official code's values for base-to-new; their use for few-shot and transfer is ours.
# bash scripts/coprompt/base2new.sh DATASET SEED TRAINER.COPROMPT.DESCRIPTIONS_FILE FILE

DATALOADER:
  K_TRANSFORMS: 2
  TRAIN_X:
    BATCH_SIZE: 4

INPUT:
  TRANSFORMS: [randaugment, normalize]

OPTIM:
  LR: 0.0035
  MAX_EPOCH: 8

PER_DATASET:
  imagenet: {TRAINER.COPROMPT: {PROMPT_DEPTH: 12, N_CTX: 4, W: 8}}
  caltech101: {TRAINER.COPROMPT: {PROMPT_DEPTH: 12, N_CTX: 4, W: 4}}
  oxford_pets: {TRAINER.COPROMPT: {PROMPT_DEPTH: 12, N_CTX: 2, W: 0.1}}
  stanford_cars: {TRAINER.COPROMPT: {PROMPT_DEPTH: 12, N_CTX: 4, W: 4}}
  oxford_flowers: {TRAINER.COPROMPT: {PROMPT_DEPTH: 9, N_CTX: 4, W: 8}}
  food101: {TRAINER.COPROMPT: {PROMPT_DEPTH: 9, N_CTX: 4, W: 0.5}, OPTIM.MAX_EPOCH: 5}
  fgvc_aircraft: {TRAINER.COPROMPT: {PROMPT_DEPTH: 9, N_CTX: 4, W: 2}}
  sun397: {TRAINER.COPROMPT: {PROMPT_DEPTH: 12, N_CTX: 4, W: 8}}
  dtd: {TRAINER.COPROMPT: {PROMPT_DEPTH: 12, N_CTX: 2, W: 8}}
  eurosat: {TRAINER.COPROMPT: {PROMPT_DEPTH: 12, N_CTX: 2, W: 0.1}}
  ucf101: {TRAINER.COPROMPT: {PROMPT_DEPTH: 12, N_CTX: 4, W: 2}}
