#!/usr/bin/env bash
# measure.sh FOLDER [PART ...]: measures the figures of docs/performance.md, or some parts of them.
# Each part leaves PART.log in the folder, and most leave PART.json, which report.py reads.
# Nothing else may use the GPU meanwhile. JOBS is the number of processes that compile at once.
set -u
mkdir -p "${1:?usage: measure.sh FOLDER [PART ...]}"
folder=$(cd "$1" && pwd) && shift
cd "$(dirname "$0")"

compare() { python compare.py --jobs "${JOBS:-8}" --json "$json" "$@"; }
models() { python models.py --json "$json" "$@"; }
training=gpt2,gemma2,moe,bert,t5,vit,resnet50,llama
shapes="matmul_nt:1024x1024x1024 matmul_nt:2048x2048x2048 matmul_nt:16384x768x3072 matmul_nn:8192x3072x768
    matmul_nt:256x8192x8192 matmul_nt:64x14336x4096 matmul_tn:768x3072x16384 matmul_nn:3000x1000x5000"

measure() {
    case $1 in
    models) models --with eager,inductor,fuser ;;
    more_models) models --with eager,inductor,fuser --jobs more_jobs.py ;;
    graphs) models --with inductor_graphs,fuser_graphs --only $training ;;
    causal) models --with inductor_causal,fuser --only gpt2,llama,moe ;;
    suite) compare --with eager,inductor,fuser,jit,symbolic ;;
    other) compare --with inductor,fuser --workloads more_workloads.py ;;
    attention) compare --with libraries,own,own_symbolic --workloads attention.py ;;
    products) compare --with libraries,eager,inductor,own --workloads products.py ;;
    ordered) compare --with eager,inductor,fuser --workloads ordered.py ;;
    matmuls) python matmul_sweep.py nt_4096 'arch="sm_80"' 'manual="by_hand"' $shapes \
        split_k_square 'split_k=8,finish="launch"' 'split_k=8,finish="serial"' ;;
    cliffs) python cliffs.py --jobs "${JOBS:-8}" --json "$json" ;;
    host) python host_time.py ;;
    *) echo "there is no part called $1" && return 1 ;;
    esac
}

[ $# -gt 0 ] || set -- models more_models graphs causal suite other attention products ordered matmuls cliffs host
scratch=$(mktemp -d) && trap 'rm -rf "$scratch"' EXIT
for part in "$@"; do
    # Every first call finds the caches empty, but in two parts that repeat the jobs of `models`.
    case $part in graphs | causal) caches=$scratch/models ;; *) caches=$scratch/$part ;; esac
    json=$folder/$part.json
    export XDG_CACHE_HOME=$caches TORCHINDUCTOR_CACHE_DIR=$caches/inductor TRITON_CACHE_DIR=$caches/triton
    measure "$part" 2>&1 | tee "$folder/$part.log"
    echo "$part was done after $SECONDS s"
done
python report.py "$folder"
