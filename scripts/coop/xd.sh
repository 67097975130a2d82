#!/usr/bin/env bash
# bash scripts/coop/xd.sh SEED [KEY VALUE ...]
exec bash "$(dirname "${BASH_SOURCE[0]}")/../run.sh" CoOp xd "$@"
