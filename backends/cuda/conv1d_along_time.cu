// conv1d over prompts that are contiguous along time, row by row. See conv1d_prompt.cuh.
#include "conv1d_prompt.cuh"

namespace convstep {
namespace {

// A group of lanes takes a channel, and each lane a vector of it at a time. The values before a vector come
// from the lane before, so no thread reads a token that another writes. The group's first lane has the window
// between turns. It begins by walking to the first aligned address, token by token.
template <class Type, int Taps, bool MayBePacked>
__global__ __launch_bounds__(CS_CONV1D_THREADS,
                             Taps == CS_DECODE_TAPS ? 8
                             : sizeof(typename Type::Bits) == 2
                                 ? 5
                                 : 4) void along_time(const __grid_constant__ cs_prompt_params k) {
  using Bits = typename Type::Bits;
  using Vector = Run<Bits, kBatch>;
  constexpr int kLag = Taps - 1, kInFlight = 32 / sizeof(Vector), kPerAccess = alignof(Vector) / sizeof(Bits);
  cs_conv1d p = assuming<Taps>(k.conv);
  p.x.inner = p.y.inner = 1;
  if constexpr (!MayBePacked)
    p.token_offsets = {};
  const int lanes = 1 << k.lane_shift, lane = threadIdx.x & (lanes - 1), turn = lanes * kBatch;
  const int channel = place_of_block(k).slab * (blockDim.x >> k.lane_shift) + (threadIdx.x >> k.lane_shift);
  wait_for_earlier_kernels();
  each_part(k, p, [&](int index, const cs_row &row, int begin, int end) {
    const int count = channel < p.channels ? end - begin : 0;
    const Bits *x = address_of<Bits>(p.x, index, channel, row.first_token + begin);
    Bits *y = address_of<Bits>(p.y, index, channel, row.first_token + begin);
    if (row.padding) {
#pragma unroll 1
      for (int t = lane; p.zero_padding && t < count; t += lanes)
        y[t] = 0;
      return;
    }

    const int unaligned =
        min(count, static_cast<int>(-(reinterpret_cast<uintptr_t>(x) / sizeof(Bits)) % kPerAccess));
    Vector next[kInFlight] = {};
    const auto load_vectors = [&](int t) {
      CS_UNROLL
      for (int v = 0; v < kInFlight; v++, t += turn)
        if (t + kBatch <= count)
          next[v] = load_run<kBatch, true>(x + t, 1);
        else if (t < count)
          next[v] = Vector::of([&](int i) { return t + i < count ? x[t + i] : Bits{}; });
    };
    int t = unaligned + lane * kBatch;
    load_vectors(t);
    Window<Type, 1, Taps> window;
    if (count > 0 && lane == 0) {
      window.open(p, index, row, channel, begin);
#pragma unroll 1
      for (int i = 0; i < unaligned; i++) {
        float token = Type::widen(x[i]), sum[1];
        window.step(&token, whole_reach(p.taps), sum);
        y[i] = finish<Type>(sum, p.silu)[0];
      }
    }
    __syncwarp();
    float carried[kLag];
    window.bias[0] = __shfl_sync(kAllLanes, window.bias[0], 0, lanes);
    CS_UNROLL
    for (int i = 0; i < Taps; i++)
      window.taps[i][0] = __shfl_sync(kAllLanes, window.taps[i][0], 0, lanes);
    CS_UNROLL
    for (int i = 0; i < kLag; i++)
      carried[i] = window.values[i][0];

#pragma unroll 1
    while (__any_sync(kAllLanes, t < count)) {
      Vector vectors[kInFlight];
      CS_UNROLL
      for (int v = 0; v < kInFlight; v++)
        vectors[v] = next[v];
      load_vectors(t + kInFlight * turn);
      CS_UNROLL
      for (int v = 0; v < kInFlight; v++, t += turn) {
        CS_UNROLL
        for (int i = 0; i < kLag; i++) {
          const float passed =
              __shfl_sync(kAllLanes, Type::widen(vectors[v][kBatch - kLag + i]), lane + lanes - 1, lanes);
          window.values[i][0] = lane == 0 ? carried[i] : passed;
          carried[i] = passed;
        }
        if (t >= count)
          continue;
        const Vector output = is_plain<Taps>(p) ? respond(window, vectors[v], Taps, true)
                                                : respond(window, vectors[v], p.taps, p.silu);
        if (t + kBatch <= count && cs_is_aligned(y + t, alignof(Vector))) {
          store_run<true>(y + t, 1, output);
        } else {
          CS_UNROLL
          for (int i = 0; i < kBatch; i++)
            if (t + i < count)
              y[t + i] = output[i];
        }
      }
    }
  });
}

template <class Type> PromptKernel kernel_for(const cs_prompt_params &k) {
  if constexpr (Type::kDtype != CONVSTEP_F32)
    if (k.usual)
      return k.conv.token_offsets.data ? along_time<Type, CS_DECODE_TAPS, true>
                                       : along_time<Type, CS_DECODE_TAPS, false>;
  return along_time<Type, CS_MAX_TAPS, true>;
}

} // namespace
} // namespace convstep

cudaError_t cs_launch_conv1d_along_time(const cs_prompt_params *k, cs_queue queue) {
  using namespace convstep;
  const convstep_dtype dtype = k->conv.x.dtype;
  const PromptKernel kernel = dtype == CONVSTEP_BF16  ? kernel_for<Bf16>(*k)
                              : dtype == CONVSTEP_F16 ? kernel_for<F16>(*k)
                                                      : kernel_for<F32>(*k);
  return launch(kernel, *k, {k->blocks, k->threads}, queue);
}
