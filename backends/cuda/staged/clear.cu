// Zeros for the words that other kernels gather by atomics.
#include "tile.cuh"

namespace convstep::staged {
namespace {

constexpr int kThreads = 256;

struct Region {
  Vec128 *vectors;
  size_t count;
};

__global__ __launch_bounds__(kThreads) void clear(Region region) {
  const size_t index = size_t{blockIdx.x} * kThreads + threadIdx.x;
  wait_for_earlier_kernels();
  if (index < region.count)
    region.vectors[index] = {};
}

} // namespace
} // namespace convstep::staged

cudaError_t cs_launch_clearing(void *memory, size_t bytes, cs_queue queue) {
  using namespace convstep;
  const staged::Region region = {static_cast<Vec128 *>(memory), bytes / sizeof(Vec128)};
  return launch(staged::clear, region, {dim3(cs_ceil_div(region.count, staged::kThreads)), staged::kThreads},
                queue);
}
