#!/usr/bin/env bash
# bash scripts/clipadapter/xd.sh SEED [KEY VALUE ...]
exec bash "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../run.sh" CLIPAdapter xd "$@"
