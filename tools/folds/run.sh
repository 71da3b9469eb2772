#!/bin/bash
# bash run.sh SECONDS OUTDIR. Writes two files: OUTDIR/paper.log and OUTDIR/paper.jsonl.
here=$(cd "$(dirname "$0")" && pwd); mkdir -p "$2"; out=$(cd "$2" && pwd)
export PYTHONPATH=$here/src${PYTHONPATH:+:$PYTHONPATH} OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 PYTHONUNBUFFERED=1
export CUDA_DEVICE_MAX_CONNECTIONS=32 PYTHONDONTWRITEBYTECODE=1 TRITON_CACHE_DIR=${TMPDIR:-/tmp}/paper-triton
"${PYTHON:-python3}" -c "import msgspec" 2>/dev/null || PYTHONPATH=$PYTHONPATH:$here/site
timeout -k 1 $(($1 - 2)) "${PYTHON:-python3}" "$here/schedule.py" $(($1 - 6)) "$out" >>"$out/paper.log" 2>&1
status=$?; tail -n 25 "$out/paper.log" | cut -c1-200; exit $status
