// Kernel launches.
#pragma once

#include "device.h"

namespace convstep {

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
};

// Uses programmatic dependent launch where the device has it, so the kernel must call
// wait_for_earlier_kernels() before it touches global memory.
template <class Params>
cudaError_t launch(void (*kernel)(Params), const Params &params, const Grid &grid, cs_queue queue) {
  if (grid.shared_bytes > 0) {
    // The limit belongs to the function, not to the launch, so every host thread must ask for the same.
    const cudaError_t error =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, queue.device->shared_bytes);
    if (error != cudaSuccess)
      return error;
  }
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const unsigned used = grid.cluster > 1 ? 2 : queue.device->overlaps_launches ? 1 : 0;
  const cudaLaunchConfig_t config = {grid.blocks,  dim3(grid.threads), static_cast<size_t>(grid.shared_bytes),
                                     queue.stream, attributes,         used};
  return cudaLaunchKernelEx(&config, kernel, params);
}

} // namespace convstep
