DATASET:
  NAME: OxfordFlowers
