DATASET:
  NAME: Shapes

MODEL:
  BACKBONE:
    NAME: ViT-B/32  # small enough for a laptop
