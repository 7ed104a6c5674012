// F(4, 3) along one axis, at the points 0, +-2/3, +-3/2 and infinity. In fp16 they have about half the error
// of the usual 0, +-1, +-2. Each function works in place, on values that lie `Step` apart.
#pragma once

#include "tile.cuh"

namespace convstep::staged {

// A thread's two channels.
struct alignas(8) Float2 {
  float low, high;
};

CS_DEVICE Float2 operator+(Float2 u, Float2 v) { return {u.low + v.low, u.high + v.high}; }
CS_DEVICE Float2 operator-(Float2 u, Float2 v) { return {u.low - v.low, u.high - v.high}; }
CS_DEVICE Float2 operator*(Float2 u, Float2 v) { return {u.low * v.low, u.high * v.high}; }
CS_DEVICE Float2 operator*(float s, Float2 v) { return {s * v.low, s * v.high}; }

template <class Type> CS_DEVICE Float2 widen(uint32_t word) {
  return {Type::widen(word), Type::widen_high(word)};
}
template <class Type> CS_DEVICE uint32_t round(Float2 v) { return Type::round_two(v.low, v.high); }

constexpr float kA = 2.F / 3, kB = 3.F / 2, kA2 = kA * kA, kB2 = kB * kB;

// Six pixels to six modes. A mode is at most (1 + kB2)(1 + kA) = 5.42 times the largest pixel.
template <int Step> CS_DEVICE void transform_input(Float2 *d) {
  const Float2 d0 = d[0], d1 = d[Step], d2 = d[2 * Step], d3 = d[3 * Step], d4 = d[4 * Step],
               d5 = d[5 * Step];
  const Float2 even_a = d4 - kB2 * d2, odd_a = d3 - kB2 * d1, even_b = d4 - kA2 * d2, odd_b = d3 - kA2 * d1;
  d[0] = d0 - (kA2 + kB2) * d2 + d4;
  d[Step] = even_a + kA * odd_a;
  d[2 * Step] = even_a - kA * odd_a;
  d[3 * Step] = even_b + kB * odd_b;
  d[4 * Step] = even_b - kB * odd_b;
  d[5 * Step] = d1 - (kA2 + kB2) * d3 + d5;
}

// Three taps to six modes. The interpolation's denominators are left to the output transform: so no tap is
// weighted by more than 1, and all modes make equal use of fp16's range.
template <int Step> CS_DEVICE void transform_filter(Float2 *g) {
  const Float2 g0 = g[0], g1 = g[Step], g2 = g[2 * Step], even_a = g0 + kA2 * g2, even_b = kA2 * g0 + g2;
  g[Step] = even_a + kA * g1;
  g[2 * Step] = even_a - kA * g1;
  g[3 * Step] = even_b + kA * g1;
  g[4 * Step] = even_b - kA * g1;
  g[5 * Step] = g2;
}

// Six modes to four pixels.
template <int Step> CS_DEVICE void transform_output(Float2 *m) {
  constexpr float kWeightA = 1 / (2 * kA2 * (kA2 - kB2)), kWeightB = 1 / (2 * (kB2 - kA2));
  const Float2 even_a = m[Step] + m[2 * Step], odd_a = m[Step] - m[2 * Step];
  const Float2 even_b = m[3 * Step] + m[4 * Step], odd_b = m[3 * Step] - m[4 * Step];
  m[0] = m[0] + kWeightA * even_a + kWeightB * even_b;
  m[Step] = kWeightA * kA * odd_a + kWeightB * kB * odd_b;
  m[2 * Step] = kWeightA * kA2 * even_a + kWeightB * kB2 * even_b;
  m[3 * Step] = m[5 * Step] + kWeightA * kA2 * kA * odd_a + kWeightB * kB2 * kB * odd_b;
}

} // namespace convstep::staged
