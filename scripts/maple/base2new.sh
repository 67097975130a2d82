#!/usr/bin/env bash
# bash scripts/maple/base2new.sh DATASET SEED [KEY VALUE ...]
exec bash "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../run.sh" MaPLe base2new "$@"
