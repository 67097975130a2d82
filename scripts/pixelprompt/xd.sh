#!/usr/bin/env bash
# bash scripts/pixelprompt/xd.sh SEED [KEY VALUE ...]
exec bash "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../run.sh" PixelPrompt xd "$@"
