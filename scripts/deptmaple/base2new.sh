#!/usr/bin/env bash
# bash scripts/deptmaple/base2new.sh DATASET SEED [KEY VALUE ...]
exec bash "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../run.sh" DePTMaPLe base2new "$@"
