#!/usr/bin/env bash
# Builds the fuzzers into build-fuzz/, and runs each for the given seconds. The corpus stays there and grows.
set -euo pipefail
cd "$(dirname "$0")/../.."
seconds=${1:-30} fuzzers=(contexts shapes steps)

CONVSTEP_CUDA=OFF cmake -S . -B build-fuzz -G Ninja --log-level=WARNING -DCONVSTEP_TESTS=ON \
  -DCMAKE_C_COMPILER=clang -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_C_FLAGS='-O2 -g -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all'
cmake --build build-fuzz --target "${fuzzers[@]/#/fuzz_}"

cd build-fuzz
mkdir -p "${fuzzers[@]/#/corpus/}"
printf '1,65536,64,2,96,96' >corpus/shapes/conv3d
printf '1,65536,2,96,96' >corpus/shapes/norm_silu
printf '(1073741824, 341)' >corpus/shapes/conv1d
for fuzzer in "${fuzzers[@]}"; do
  if ! ASAN_OPTIONS=allocator_may_return_null=1 "tests/fuzz_$fuzzer" "corpus/$fuzzer" -max_total_time="$seconds" \
    -max_len=256 -len_control=0 -timeout=10 -malloc_limit_mb=-1 2>"$fuzzer.log"; then
    grep -v '^#[0-9]' "$fuzzer.log" >&2
    exit 1
  fi
  echo "fuzz_$fuzzer: $(tail -n 1 "$fuzzer.log")"
done
