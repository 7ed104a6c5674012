// How bf16's range fits into fp16's. Every factor is a power of two, so none adds an error.
//
//   U = weight * 2^-(in exponent + out exponent)      V = x * 2^(in exponent - tile exponent)
//
// An input channel's exponent is that of its largest weight, each weight taken relative to the largest of its
// output channel. So a loud channel to which all filters give little weight does not crowd out the others.
// An output channel's exponent brings the magnitudes of its weights to a sum below 2^15.
// A tile's exponent keeps its largest value below 2^11, and so its modes below 5.42^2 * 2^11 < 65504. As the
// GEMM divides by 2^15, M has the same bound, whatever the signs. It also keeps that value above 2^-2, which
// leaves a typical element of M at least six binades above fp16's subnormals.
//
// A GEMM sums over three frames, so they need one exponent, and it must not depend on a later frame. So a
// tile keeps its exponent from frame to frame for as long as its values fit. An output tile whose frames
// differ in it is a *seam*.
#pragma once

#include "winograd.cuh"

namespace convstep::staged {

// Exponents that are gathered by atomicMax have this added, which leaves 0 to mean "nothing but zeros".
constexpr int kBias = 1024;

// The exponents that a tile's largest value may have in V, and the one that it gets when it does not fit.
constexpr int kLowestPeak = -2, kHighestPeak = 10, kFreshPeak = 6;

// Every tile's exponent at first. It fits largest values from 2^-5 to 2^8.
constexpr int kUsualExponent = -3;

// Marks a tile of zeros. It is right under any exponent, so it makes no seam.
constexpr int kNoExponent = -kBias;

constexpr uint32_t kMagnitude = 0x7fff, kInfinity = 0x7f80; // of bf16

// Takes a bf16's bits without the sign. Tiny values count as 2^-117, so that fp32 holds their factors.
CS_DEVICE int exponent_of(uint32_t magnitude) { return max(static_cast<int>(magnitude >> 7) - 127, -117); }

// At most 2^127: infinity times a zero would be a NaN.
CS_DEVICE float power_of_two(int exponent) {
  const auto normal = [](int e) { return __int_as_float((min(max(e, -127), 127) + 127) << 23); };
  return exponent >= -126 ? normal(exponent) : normal(exponent + 64) * 0x1p-64F;
}

CS_DEVICE bool fits(int biased_peak, int exponent) {
  const int peak = biased_peak - kBias - exponent;
  return peak >= kLowestPeak && peak <= kHighestPeak;
}

CS_DEVICE int exponent_for(int biased_peak) { return biased_peak - kBias - kFreshPeak; }

CS_DEVICE cs_tile_range *ranges_of(const cs_band &band, int tile) {
  return band.ranges + int64_t{tile} * band.stream_frames;
}

// The frames that one tile of output frame `frame` reads, taken together.
struct OutputRange {
  unsigned long long nonfinite = 0;
  int exponent = kNoExponent; // M has the largest of theirs

  CS_DEVICE OutputRange(const cs_band &band, int tile, int frame) {
    const cs_tile_range *ranges = ranges_of(band, tile) + frame;
    CS_UNROLL
    for (int tap = 0; tap < CS_MAX_TIME_TAPS; tap++) {
      const cs_tile_range range = ranges[min(tap, band.filters.time_taps - 1)];
      exponent = max(exponent, range.exponent);
      nonfinite |= range.nonfinite;
    }
  }
};

} // namespace convstep::staged
