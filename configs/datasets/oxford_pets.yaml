DATASET:
  NAME: OxfordPets
