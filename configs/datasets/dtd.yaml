DATASET:
  NAME: DescribableTextures
