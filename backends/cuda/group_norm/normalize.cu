// GroupNorm's second pass: from x and its channels' affine maps to y.
#include "../launch.cuh"
#include "walk.cuh"

namespace convstep {
namespace {

struct Map {
  float center, gain, offset;

  CS_DEVICE float operator()(float x) const { return fmaf(x - center, gain, offset); }
};

// scale and shift, from one channel on. Without them, nothing but the constructor may be called.
template <class Type> struct Modulation {
  const Params &p;
  Clip<Type> scale, shift;

  CS_DEVICE Modulation(const Params &params, const Part &part, int channel)
      : p(params), scale(p.problem.scale, part.slab.batch, channel),
        shift(p.problem.shift, part.slab.batch, channel) {}

  CS_DEVICE cs_pixel_place coarse(cs_pixel_place place) const {
    return {place.frame, static_cast<unsigned>(cs_quotient(place.row, p.row_repeats)),
            static_cast<unsigned>(cs_quotient(place.column, p.column_repeats))};
  }

  CS_DEVICE void apply(float &value, cs_pixel_place place) const {
    value = fmaf(value, Type::widen(*scale.at(coarse(place))), Type::widen(*shift.at(coarse(place))));
  }

  CS_DEVICE void apply_to_channels(float (&values)[kElements<Type>], cs_pixel_place place) const {
    const auto *from_scale = scale.at(coarse(place)), *from_shift = shift.at(coarse(place));
    Vec128 scales, shifts;
    if (p.wide_modulation) {
      scales = *reinterpret_cast<const Vec128 *>(from_scale);
      shifts = *reinterpret_cast<const Vec128 *>(from_shift);
    } else {
      scales = gather(from_scale, scale.volume.channel);
      shifts = gather(from_shift, shift.volume.channel);
    }
    CS_UNROLL
    for (int j = 0; j < kElements<Type>; j++)
      values[j] = fmaf(values[j], element_of<Type>(scales, j), element_of<Type>(shifts, j));
  }

  // Shifts the words in one at a time. Unrolled, this rare path would cost the common one its registers.
  static CS_DEVICE Vec128 gather(const typename Type::Bits *next, int64_t stride) {
    constexpr int kPerWord = kElements<Type> / 4;
    Vec128 vec = {};
#pragma unroll 1
    for (int i = 0; i < 4; i++, next += kPerWord * stride) {
      const uint32_t word = kPerWord == 2 ? next[0] | uint32_t{next[stride]} << 16 : next[0];
      vec = {{vec.word[1], vec.word[2], vec.word[3], word}};
    }
    return vec;
  }
};

// `finish(values)` takes each vector in turn from x to the activation's input. A thread stores only what it
// has itself loaded, so y may be x.
template <class Type, class Finish>
CS_DEVICE void normalize_vectors(const Params &p, Vectors<Type> x, Vectors<Type> y, int steps,
                                 Finish finish) {
#pragma unroll 1
  for (int left = steps; left > 0; left -= kLoads) {
    Vec128 held[kLoads];
    x.load(held, left);
    CS_UNROLL
    for (int i = 0; i < kLoads; i++)
      if (i < left) {
        float values[kElements<Type>];
        CS_UNROLL
        for (int j = 0; j < kElements<Type>; j++)
          values[j] = element_of<Type>(held[i], j);
        finish(values);
        activate(values, p.problem.norm.silu);
        store_floats<Type>(y.take(), values);
      }
  }
}

template <class Type>
CS_DEVICE void normalize_elements(const Params &p, const Part &part, Share share, Map map) {
  const cs_norm &n = p.problem.norm;
  const Clip<Type> x(n.x, part.slab.batch, part.channel), y(n.y, part.slab.batch, part.channel);
  const Modulation<Type> modulation(p, part, part.channel);
  cs_pixel_place place = part.place_of(p, share.pixel), ahead = place;
#pragma unroll 1
  for (int left = share.steps; left > 0; left -= kLoads) {
    float values[kLoads];
    load_elements(values, p, x, ahead, left);
    CS_UNROLL
    for (int i = 0; i < kLoads; i++)
      if (i < left) {
        float value = map(values[i]);
        if (p.problem.scale.data)
          modulation.apply(value, place);
        *y.at(place) = Type::round(n.silu ? silu(value) : value);
        place = add(p, place, p.element_step);
      }
  }
}

template <class Type>
__global__ __launch_bounds__(kThreads, 3) void normalize_channels_last(const __grid_constant__ Params p) {
  constexpr int kWidth = kElements<Type>;
  const cs_norm &n = p.problem.norm;
  const Part part = part_of(p, blockIdx.x);
  const Share share = share_channels_last<Type>(p, part);
  const Vectors<Type> x(p, part.start_in<Type>(p, n.x), p.x_step, share),
      y(p, part.start_in<Type>(p, n.y), p.y_step, share);
  const Modulation<Type> modulation(p, part, share.channel);
  cs_pixel_place place = part.place_of(p, share.pixel);
  const int64_t first_map = part.slab.index * n.channels + share.channel;
  wait_for_earlier_kernels();

  float center[kWidth], gain[kWidth], offset[kWidth];
  load_floats<F32>(center, p.statistics.maps.center, first_map);
  load_floats<F32>(gain, p.statistics.maps.gain, first_map);
  load_floats<F32>(offset, p.statistics.maps.offset, first_map);
  normalize_vectors(p, x, y, share.steps, [&](float(&values)[kWidth]) {
    CS_UNROLL
    for (int j = 0; j < kWidth; j++)
      values[j] = Map{center[j], gain[j], offset[j]}(values[j]);
    if (p.problem.scale.data) {
      modulation.apply_to_channels(values, place);
      place = add(p, place, p.vector_step);
    }
  });
}

template <class Type>
__global__ __launch_bounds__(kThreads, 3) void normalize_planes(const __grid_constant__ Params p) {
  const cs_norm &n = p.problem.norm;
  const Part part = part_of(p, blockIdx.x);
  auto *x = part.start_in<Type>(p, n.x), *y = part.start_in<Type>(p, n.y);
  const bool align_alike =
      (reinterpret_cast<uintptr_t>(x) - reinterpret_cast<uintptr_t>(y)) % sizeof(Vec128) == 0;
  const PlaneCut<Type> cut(part, x, p.has_vectors && align_alike);
  const Share vectors = cut.share_vectors(), elements = cut.share_elements();
  const int64_t index = part.slab.index * n.channels + part.channel;
  wait_for_earlier_kernels();

  const Map map = {p.statistics.maps.center[index], p.statistics.maps.gain[index],
                   p.statistics.maps.offset[index]};
  if (elements.steps)
    normalize_elements<Type>(p, part, elements, map);
  const Modulation<Type> modulation(p, part, part.channel);
  cs_pixel_place place = part.place_of(p, vectors.pixel);
  normalize_vectors(p, Vectors<Type>(p, x, 1, vectors), Vectors<Type>(p, y, 1, vectors), vectors.steps,
                    [&](float(&values)[kElements<Type>]) {
                      CS_UNROLL
                      for (float &value : values)
                        value = map(value);
                      if (p.problem.scale.data) {
                        cs_pixel_place each = place; // a vector may lie in several rows
                        CS_UNROLL
                        for (float &value : values) {
                          modulation.apply(value, each);
                          each = add(p, each, {0, 0, 1});
                        }
                        place = add(p, place, p.vector_step);
                      }
                    });
}

template <class Type> cudaError_t launch_normalize(const Params &p, cs_queue queue) {
  return launch(p.channels_last ? normalize_channels_last<Type> : normalize_planes<Type>, p,
                {static_cast<unsigned>(p.blocks), p.threads}, queue);
}

} // namespace
} // namespace convstep

cudaError_t cs_launch_group_normalize(const cs_group_norm_params *p, cs_queue queue) {
  using namespace convstep;
  const convstep_dtype dtype = p->problem.norm.dtype;
  return (dtype == CONVSTEP_BF16  ? launch_normalize<Bf16>
          : dtype == CONVSTEP_F16 ? launch_normalize<F16>
                                  : launch_normalize<F32>)(*p, queue);
}
