#!/usr/bin/env bash
# bash scripts/prograd/base2new.sh DATASET SEED [KEY VALUE ...]
exec bash "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../run.sh" ProGrad base2new "$@"
