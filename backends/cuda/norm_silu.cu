// The per-pixel norm and SiLU.
#include "element.cuh"
#include "launch.cuh"
#include "norm_silu.h"

namespace convstep {
namespace {

CS_DEVICE float scale_for(float squares, int64_t channels) {
  return sqrtf(static_cast<float>(channels)) * rsqrtf(squares < 1e-24F ? 1e-24F : squares);
}

CS_DEVICE float activate(const cs_norm &norm, float value) { return norm.silu ? silu(value) : value; }

// Channels-last, in one pass: a pixel stays in its lanes' registers between the sum and the scaling.
template <class Type>
__global__ __launch_bounds__(CS_NORM_THREADS) void norm_by_lanes(const __grid_constant__ cs_norm_params p) {
  const int64_t pixel = int64_t{blockIdx.x} * (CS_NORM_THREADS / p.lanes) + threadIdx.x / p.lanes;
  const int member = threadIdx.x % p.lanes, vecs = pixel < p.pixels ? p.norm.channels / 8 : 0;
  const Vec128 *x =
      reinterpret_cast<const Vec128 *>(static_cast<const uint16_t *>(p.norm.x.data) + pixel * p.x_step);
  Vec128 *y = reinterpret_cast<Vec128 *>(static_cast<uint16_t *>(p.norm.y.data) + pixel * p.y_step);
  wait_for_earlier_kernels();

  Vec128 held[CS_NORM_VECS] = {};
  CS_UNROLL
  for (int i = 0; i < CS_NORM_VECS; i++)
    if (i * p.lanes + member < vecs)
      held[i] = x[i * p.lanes + member];
  float squares = 0;
  CS_UNROLL
  for (int i = 0; i < CS_NORM_VECS * 4; i++) {
    const float low = Type::widen(held[i / 4].word[i % 4]), high = Type::widen_high(held[i / 4].word[i % 4]);
    squares = fmaf(low, low, fmaf(high, high, squares));
  }
  for (int distance = p.lanes / 2; distance > 0; distance /= 2)
    squares += __shfl_xor_sync(kAllLanes, squares, distance);

  const float scale = scale_for(squares, p.norm.channels);
  CS_UNROLL
  for (int i = 0; i < CS_NORM_VECS; i++) {
    const int vec = i * p.lanes + member;
    if (vec >= vecs)
      break;
    const Vec128 gamma = static_cast<const Vec128 *>(p.norm.gamma)[vec];
    CS_UNROLL
    for (int j = 0; j < 4; j++) {
      const uint32_t word = held[i].word[j], gains = gamma.word[j];
      held[i].word[j] =
          Type::round_two(activate(p.norm, Type::widen(word) * scale * Type::widen(gains)),
                          activate(p.norm, Type::widen_high(word) * scale * Type::widen_high(gains)));
    }
    y[vec] = held[i];
  }
}

// Any strides: a thread reads its pixel twice. Lanes lie along W, so planar tensors coalesce.
template <class Type>
__global__ __launch_bounds__(CS_NORM_THREADS) void norm_by_thread(const __grid_constant__ cs_norm_params p) {
  const cs_norm &n = p.norm;
  const int64_t pixel = int64_t{blockIdx.x} * CS_NORM_THREADS + threadIdx.x;
  wait_for_earlier_kernels();
  if (pixel >= p.pixels)
    return;
  const cs_coord at = cs_position_of(pixel, n.size);
  const uint16_t *x = cs_at(&n.x, at.batch, 0, at.frame, at.row, at.column);
  uint16_t *y = cs_at(&n.y, at.batch, 0, at.frame, at.row, at.column);
  const int channels = static_cast<int>(n.channels);
  float squares = 0;
#pragma unroll 8
  for (int c = 0; c < channels; c++)
    squares = fmaf(Type::widen(x[c * n.x.channel]), Type::widen(x[c * n.x.channel]), squares);
  const float scale = scale_for(squares, channels);
  for (int c = 0; c < channels; c++) {
    const float gain = load_parameter<Type>(n.gamma, n.gamma_dtype, c * n.gamma_stride);
    y[c * n.y.channel] = Type::round(activate(n, Type::widen(x[c * n.x.channel]) * scale * gain));
  }
}

} // namespace
} // namespace convstep

cudaError_t cs_launch_norm_silu(const cs_norm_params *p, cs_queue queue) {
  using namespace convstep;
  const bool bf16 = p->norm.dtype == CONVSTEP_BF16;
  const auto by_lanes = bf16 ? norm_by_lanes<Bf16> : norm_by_lanes<F16>;
  const auto by_thread = bf16 ? norm_by_thread<Bf16> : norm_by_thread<F16>;
  const int64_t blocks = cs_ceil_div(p->pixels * cs_max(p->lanes, 1), CS_NORM_THREADS);
  return launch(p->lanes ? by_lanes : by_thread, *p, {static_cast<unsigned>(blocks), CS_NORM_THREADS}, queue);
}
