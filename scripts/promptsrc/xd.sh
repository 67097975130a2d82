#!/usr/bin/env bash
# bash scripts/promptsrc/xd.sh SEED [KEY VALUE ...]
exec bash "$(dirname "${BASH_SOURCE[0]}")/../run.sh" PromptSRC xd "$@"
