#!/usr/bin/env bash
# bash scripts/promptsrc/base2new.sh DATASET SEED [KEY VALUE ...]
exec bash "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../run.sh" PromptSRC base2new "$@"
