// Which pixels a block has, and how a thread steps through its share of them.
#pragma once

#include "../norms.cuh"
#include "params.h"

namespace convstep {

using Params = cs_group_norm_params;
constexpr int kThreads = CS_GROUP_NORM_THREADS, kLoads = CS_GROUP_NORM_LOADS;

// ---- Pixels ----

// Leaves the quotient in `number`, and returns the remainder. The first guess is at most one too small.
CS_DEVICE unsigned split_off(uint64_t &number, cs_side side) {
  const uint64_t guess = __umul64hi(number, side.reciprocal);
  const unsigned rest = static_cast<unsigned>(number) - static_cast<unsigned>(guess) * side.size;
  number = guess + (rest >= side.size);
  return rest >= side.size ? rest - side.size : rest;
}

// Adds with carries, so that a step needs no division.
CS_DEVICE cs_pixel_place add(const Params &p, cs_pixel_place at, cs_pixel_place step) {
  const unsigned column = at.column + step.column, next_row = column >= p.width.size;
  const unsigned row = at.row + step.row + next_row, next_frame = row >= p.height.size;
  return {at.frame + step.frame + next_frame, next_frame ? row - p.height.size : row,
          next_row ? column - p.width.size : column};
}

// One channel of one sample.
template <class Type> struct Clip {
  const cs_volume &volume;
  typename Type::Bits *start;

  CS_DEVICE Clip(const cs_volume &v, unsigned batch, unsigned channel)
      : volume(v),
        start(static_cast<typename Type::Bits *>(v.data) + (batch * v.batch + channel * v.channel)) {}

  CS_DEVICE typename Type::Bits *at(cs_pixel_place place) const {
    return start + (place.frame * volume.frame + place.row * volume.row + place.column * volume.column);
  }
};

// ---- Parts ----

struct Slab {
  int index, batch, first_frame;

  CS_DEVICE Slab(const Params &p, int slab)
      : index(slab), batch(slab), first_frame(cs_split_off(&batch, p.sample_slabs)) {}
};

struct Part {
  Slab slab;
  int channel;   // 0 if the part has them all
  int index;     // among the parts of its slab and channel
  int64_t first; // within the slab
  int pixels;

  CS_DEVICE cs_pixel_place place_of(const Params &p, int pixel) const {
    uint64_t rest = first + pixel;
    const unsigned column = split_off(rest, p.width), row = split_off(rest, p.height);
    return {slab.first_frame + static_cast<unsigned>(rest), row, column};
  }

  template <class Type> CS_DEVICE typename Type::Bits *start_in(const Params &p, const cs_volume &v) const {
    return Clip<Type>(v, slab.batch, channel).at(place_of(p, 0));
  }
};

CS_DEVICE Part part_of(const Params &p, int block) {
  const int in_run = cs_split_off(&block, p.run_parts), run = cs_split_off(&block, p.slab_runs);
  const int channel = cs_split_off(&block, p.channels);
  const int64_t before = int64_t{in_run} * p.part_pixels;
  return {Slab(p, block), channel, run * p.run_parts.value + in_run, run * p.run_pixels + before,
          static_cast<int>(cs_min(p.part_pixels, p.run_pixels - before))};
}

// ---- A thread's share of a part ----

// Where it starts within the part, and how many vectors or elements it has.
struct Share {
  int pixel, channel, steps;
};

// Neighbouring threads have neighbouring vectors of a pixel. Those that fill up the last warp have none.
template <class Type> CS_DEVICE Share share_channels_last(const Params &p, const Part &part) {
  int pixel = threadIdx.x;
  const int lane = cs_split_off(&pixel, p.lanes), at_once = p.step_pixels.value;
  return {pixel, lane * kElements<Type>,
          pixel < at_once ? cs_quotient(part.pixels + at_once - 1 - pixel, p.step_pixels) : 0};
}

// A part of a plane is a head of single elements, aligned vectors, and a tail of single elements.
template <class Type> struct PlaneCut {
  int head, vectors, elements;

  CS_DEVICE PlaneCut(const Part &part, const void *start, bool has_vectors) {
    const uintptr_t bytes_before = (0 - reinterpret_cast<uintptr_t>(start)) % sizeof(Vec128);
    head = has_vectors ? min(static_cast<int>(bytes_before / sizeof(typename Type::Bits)), part.pixels)
                       : part.pixels;
    vectors = (part.pixels - head) / kElements<Type>;
    elements = part.pixels - vectors * kElements<Type>;
  }

  static CS_DEVICE int steps_for(int count) {
    return static_cast<int>((count + kThreads - 1 - threadIdx.x) / kThreads);
  }

  CS_DEVICE Share share_vectors() const {
    return {head + static_cast<int>(threadIdx.x) * kElements<Type>, 0, steps_for(vectors)};
  }

  // Beside vectors there are too few elements for a second step, so no thread steps from the head to the
  // tail.
  CS_DEVICE Share share_elements() const {
    const int thread = threadIdx.x;
    return {thread < head ? thread : thread + vectors * kElements<Type>, 0, steps_for(elements)};
  }
};

// A thread's vectors in x or in y, whose pixels lie `pixel_step` elements apart.
template <class Type> struct Vectors {
  typename Type::Bits *next;
  int64_t stride;

  CS_DEVICE Vectors(const Params &p, typename Type::Bits *part_start, int64_t pixel_step, Share share)
      : next(part_start + (share.pixel * pixel_step + share.channel)),
        stride(p.step_pixels.value * pixel_step) {}

  CS_DEVICE Vec128 *take() {
    Vec128 *vec = reinterpret_cast<Vec128 *>(next);
    next += stride;
    return vec;
  }

  // Starts all the loads at once. Past the `left` that there are, it gives zeros.
  CS_DEVICE void load(Vec128 (&held)[kLoads], int left) {
    CS_UNROLL
    for (int i = 0; i < kLoads; i++) {
      const Vec128 *from = take();
      held[i] = {};
      if (i < left)
        held[i] = *from;
    }
  }
};

// The same for single elements, from `place` on.
template <class Type>
CS_DEVICE void load_elements(float (&values)[kLoads], const Params &p, const Clip<Type> &x,
                             cs_pixel_place &place, int left) {
  typename Type::Bits held[kLoads] = {};
  CS_UNROLL
  for (int i = 0; i < kLoads; i++) {
    if (i < left)
      held[i] = *x.at(place);
    place = add(p, place, p.element_step);
  }
  CS_UNROLL
  for (int i = 0; i < kLoads; i++)
    values[i] = Type::widen(held[i]);
}

} // namespace convstep
