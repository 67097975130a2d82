#!/usr/bin/env bash
# bash scripts/rpp/xd.sh SEED [KEY VALUE ...]
exec bash "$(dirname "${BASH_SOURCE[0]}")/../run.sh" RPP xd "$@"
