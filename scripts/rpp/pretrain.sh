#!/usr/bin/env bash
# bash scripts/rpp/pretrain.sh DATASET SEED [KEY VALUE ...]
exec bash "$(dirname "${BASH_SOURCE[0]}")/../run.sh" RPP pretrain "$@"
