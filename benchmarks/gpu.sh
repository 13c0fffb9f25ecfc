#!/usr/bin/env bash
# Check and time all that needs a GPU or many cores: gpu.sh OUTPUT_FOLDER [PIECE...]
#
# The pieces, in order of worth. Each is stopped before ten minutes, and writes PIECE.log as it goes.
#   tests     the GPU's tests, beside the fuzzer
#   baseline  custom cells against a torch.compile'd step looped in a CUDA graph
#   cudnn     layer-norm LSTM and sLSTM against cuDNN's LSTM, and the host's share of a short call
#   linear    linear recurrences, against accelerated-scan if it is installed
#   threads   1 to 16 threads against nn.LSTM and JAX
#   ptb       Penn Treebank against stock PyTorch. PTB names the folder of its three files
#   more      the other precisions, and the presets' perplexities
set -uo pipefail
mkdir -p "${1:?name a folder for the results}"
out=$(realpath "$1")
data=$(realpath -e "${PTB:-}" 2>/dev/null || echo ptb)
shift
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD/src:$PWD/tests${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

run() {  # seconds, then Python's arguments
    echo "== $(date +%T) ${*:2}"
    timeout --kill-after 5 "$1" python "${@:2}" || { echo "== FAILED with status $?: ${*:2}"; return 1; }
}

tests() {
    export OMP_NUM_THREADS=1
    for seed in 1000 2000 3000 4000; do
        run 240 -m fuzz --device cuda --minutes 2.5 --seed $seed &
    done
    run 420 -m pytest -v --tb=short -n 10 tests/runtime/cuda/test_{on_gpu,replays}.py tests/test_drivers.py \
        tests/codegen/test_operations.py tests/cells/test_losses.py tests/lm/fitting/test_capture.py \
        tests/lm/infer/test_{adaptation,evaluation,sampling,scoring}.py
    wait
}

baseline() {
    run 400 benchmarks/cells.py --device cuda graph-{gated,spiking,world-model} --shape=50,16,{128,512,1024}
}

cudnn() {
    run 200 benchmarks/cells.py --device cuda
    run 60 benchmarks/cells.py --device cuda --alone --shape 2,1,32
}

linear() { run 300 benchmarks/linear_scan.py; }

threads() { run 300 benchmarks/threads.py; }

ptb() { run 240 benchmarks/ptb.py "$data" --device cuda --precision tf32; }

more() {
    run 120 benchmarks/ptb.py "$data" --device cuda --precision bfloat16
    run 150 benchmarks/cells.py --device cuda --precision bfloat16
    run 120 benchmarks/ptb.py "$data" --device cuda --precision float32
    for preset in fast good; do
        run 80 benchmarks/presets.py "$data" --preset $preset --device cuda --seeds 0
    done
}

pieces=(tests baseline cudnn linear threads ptb more)
status=0
for piece in ${*:-${pieces[*]}}; do
    [[ " ${pieces[*]} " == *" $piece "* ]] || { echo "there is no piece $piece; choose from ${pieces[*]}"; exit 2; }
    $piece 2>&1 | tee "$out/$piece.log"
    grep -q '^== FAILED' "$out/$piece.log" && status=1
done
exit $status
