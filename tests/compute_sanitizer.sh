#!/usr/bin/env bash
# Runs test_cuda_tour.c under compute-sanitizer. Takes the test binary, and tools if not all four are wanted.
# CONVSTEP_TOUR names other tests, as a Criterion filter.
set -euo pipefail
tests=${1:?usage: compute_sanitizer.sh CONVSTEP_TESTS [TOOL]...} tools=("${@:2}") failed=()
((${#tools[@]})) || tools=(memcheck initcheck synccheck racecheck)
PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
export CONVSTEP_MAX_ISA=baseline # one CPU kernel is enough to compare with

# Without a GPU the tour would be skipped, and every tool would be content.
CONVSTEP_REQUIRE=cuda "$tests" --color=never --filter 'availability/required_*'
for tool in "${tools[@]}"; do
  SECONDS=0
  compute-sanitizer --tool "$tool" --target-processes all --error-exitcode 1 --print-limit 10 \
    "$tests" --color=never --jobs 1 --filter "${CONVSTEP_TOUR:-cuda_tour/*}" || failed+=("$tool")
  echo "$tool took $SECONDS s"
done
echo "compute-sanitizer: $((${#tools[@]} - ${#failed[@]})) passed, ${#failed[@]} failed ${failed[*]}"
((${#failed[@]} == 0))
