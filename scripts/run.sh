#!/usr/bin/env bash
# The helper behind scripts/<method>/<protocol>.sh: run.sh TRAINER PROTOCOL ARGUMENTS...
# Reads DATA, OUTPUT, SHOTS, CFG and INIT; and NPROC, the number of processes to train with.
set -euo pipefail
trainer=$1 protocol=$2
shift 2

case $protocol in
    fewshot) needs=2 usage="DATASET SHOTS [SEED]" ;;
    xd) needs=1 usage="SEED" ;;
    *) needs=2 usage="DATASET SEED" ;;
esac
if [ $# -lt $needs ] || [[ $1 == -* || -z $1 || -z ${!needs} ]]; then
    echo "usage: $protocol.sh $usage [KEY VALUE ...]" >&2
    exit 2
fi

dataset=$1 shots=${SHOTS:-} seed=
case $protocol in
    fewshot) shots=$2; if [[ ${3:-} =~ ^[0-9,]+$ ]]; then seed=$3; needs=3; fi ;;
    xd) dataset=imagenet seed=$1 ;;
    *) seed=$2 ;;
esac
shift $needs

source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/environment.sh"
use_environment
exec "$PYTHON" -P ${NPROC:+-m torch.distributed.run --standalone --nproc-per-node "$NPROC"} -m vlprompt run "$protocol" \
    --trainer "$trainer" --dataset="$dataset" ${seed:+--seed="$seed"} ${shots:+--shots="$shots"} \
    --root="${DATA:-./data}" --output="${OUTPUT:-./output}" ${CFG:+--recipe="$CFG"} ${INIT:+--init="$INIT"} "$@"
