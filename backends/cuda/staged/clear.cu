// Zeros for the words that other kernels gather by atomics.
#include "tile.cuh"

namespace convstep::staged {
namespace {

constexpr int kThreads = 256;

struct Span {
  Vec128 *vectors;
  size_t count;
};

__global__ __launch_bounds__(kThreads) void clear(Span span) {
  const size_t index = size_t{blockIdx.x} * kThreads + threadIdx.x;
  wait_for_earlier_kernels();
  if (index < span.count)
    span.vectors[index] = {};
}

} // namespace
} // namespace convstep::staged

cudaError_t cs_launch_clearing(void *memory, size_t bytes, cs_queue queue) {
  using namespace convstep;
  const staged::Span span = {static_cast<Vec128 *>(memory), bytes / sizeof(Vec128)};
  return launch(staged::clear, span, {dim3(cs_ceil_div(span.count, staged::kThreads)), staged::kThreads},
                queue);
}
