#!/usr/bin/env bash
# bash scripts/ivlp/xd.sh SEED [KEY VALUE ...]
exec bash "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../run.sh" IVLP xd "$@"
