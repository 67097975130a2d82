#!/usr/bin/env bash
# bash scripts/tcp/xd.sh SEED [KEY VALUE ...]
exec bash "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../run.sh" TCP xd "$@"
