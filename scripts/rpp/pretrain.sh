#!/usr/bin/env bash
# bash scripts/rpp/pretrain.sh DATASET SEED [KEY VALUE ...]
exec bash "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../run.sh" RPP pretrain "$@"
