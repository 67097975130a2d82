#!/usr/bin/env bash
# bash scripts/promptsrc/xd.sh SEED [KEY VALUE ...]
exec bash "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../run.sh" PromptSRC xd "$@"
