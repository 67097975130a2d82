#!/usr/bin/env bash
# bash scripts/pomp/pretrain.sh DATASET SEED [KEY VALUE ...]
exec bash "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../run.sh" POMP pretrain "$@"
