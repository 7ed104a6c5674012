#!/usr/bin/env bash
# The command, the examples and the installed library, as a user runs them. Takes the build folder.
set -euo pipefail
source=$(realpath "$(dirname "$0")/..") build=$(realpath "$1") passed=0
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# expect STATUS TEXT COMMAND...
expect() {
  local status=0 output
  output=$("${@:3}" 2>&1) || status=$?
  if [[ $status != "$1" || $output != *"$2"* ]]; then
    printf '%s\n%s: expected status %s and "%s", got status %s\n' "$output" "${*:3}" "$1" "$2" "$status" >&2
    exit 1
  fi
  passed=$((passed + 1))
}

for backend in auto cpu reference; do
  export CONVSTEP_BACKEND=$backend
  expect 0 'an inner pixel is 27' "$build/examples/conv3d_stream"
  expect 0 'token 4: 1.76' "$build/examples/conv1d_step"
  expect 0 'step 3, tokens seen by each row: 0 2 3' "$build/examples/conv1d_serving"
done
unset CONVSTEP_BACKEND

convstep=$build/convstep
verdicts() { "$convstep" "$@" --json 2>/dev/null | python3 -c 'import json, sys; print(sorted({row["verdict"] for row in json.load(sys.stdin)} - {"skipped", None}))'; }
expect 0 baseline "$convstep" info
team() { "$@" "$convstep" info | sed -n 's/.*a team of \([0-9]*\).*/[\1]/p'; }
one_cpu=(taskset --cpu-list "$(awk '/^Cpus_allowed_list/ { print $2 + 0 }' /proc/self/status)")
expect 0 '[1]' team env OMP_NUM_THREADS=1
expect 0 '[1]' team env -u OMP_NUM_THREADS "${one_cpu[@]}"
expect 0 '[1]' team env OMP_NUM_THREADS=8 OMP_PROC_BIND=true "${one_cpu[@]}"
expect 0 'carry bit-exact: ok' "$convstep" demo
expect 0 "['ok']" verdicts check correctness
expect 0 "['ok']" verdicts bench 1,8,8,1,8,8 '(16, 64)' 3X40 --backend CPU
expect 0 sample "$convstep" check 1,64,64,2,96,96 --layout Channels-Last --padding replicate --residual
expect 0 'accepts' env CONVSTEP_VERBOSE=1 "$convstep" check 2,8
expect 2 'no set and no shape' "$convstep" check 1,2,3
expect 2 'between 1 and 2^30' "$convstep" bench 99999999999999999999,4
expect 2 "--math cannot be 'slow': expected one of exact, fast" "$convstep" bench --math slow
expect 2 'demo has no use for --dtype' "$convstep" demo --threads 1 --dtype fp16
expect 2 'backend cuda is unavailable' env CUDA_VISIBLE_DEVICES= "$convstep" check --backend cuda
expect 1 'needs nvcc' env -u CUDACXX -u CONVSTEP_CUDA cmake -S "$source" -B "$scratch/no-toolkit" -DCONVSTEP_CUDA=ON -DCMAKE_CUDA_COMPILER=

cmake --install "$build" --prefix "$scratch/prefix" >/dev/null
cp "$source"/examples/{example.h,conv1d_step.c} "$scratch"
cd "$scratch"
library=$(find prefix -name libconvstep.so.0)
expect 0 '' diff "$source/tests/exported_symbols.txt" <(nm -D --defined-only --format=just-symbols "$library" | LC_ALL=C sort)
PKG_CONFIG_PATH=$(dirname "$library")/pkgconfig pkg-config --cflags --libs convstep | xargs cc -std=c11 conv1d_step.c
expect 0 'token 4: 1.76' env LD_LIBRARY_PATH="$(dirname "$library")" ./a.out
echo '#include <convstep.h>
int main() { convstep_context *context; return convstep_context_create(nullptr, &context); }' >main.cpp
echo 'cmake_minimum_required(VERSION 3.22)
project(user CXX)
find_package(convstep REQUIRED)
add_executable(user main.cpp)
target_link_libraries(user convstep::convstep_static)' >CMakeLists.txt
cmake -B user -DCMAKE_PREFIX_PATH="$scratch/prefix" >/dev/null
cmake --build user >/dev/null
expect 0 '' user/user

echo "programs: $passed passed, 0 failed"
