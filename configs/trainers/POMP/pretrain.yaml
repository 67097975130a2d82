# POMP, pretraining. Published (arXiv 2304.04704): its batch of 32 on each of 8 GPUs is 256 here, where batches are
# global. Scoring the last epoch is ours.
# bash scripts/pomp/pretrain.sh DATASET SEED

INPUT:
  TRANSFORMS: [random_resized_crop, random_flip, randaugment2, normalize]

DATALOADER:
  K_TRANSFORMS: 4
  TRAIN_X:
    BATCH_SIZE: 256

OPTIM:
  LR: 0.002
  MAX_EPOCH: 20

TRAINER:
  POMP:
    N_CTX: 16
    UPDATE_CLASS_NUM: 1000

VARIANTS:
  short: {TRAINER.POMP.N_CTX: 4, OPTIM.MAX_EPOCH: 5}  # also published
  exact: {TRAINER.POMP.EPT: false}  # every class at every step
