// What the kernels of the norms share: vectors of any element type, to and from floats.
#pragma once

#include "element.cuh"
#include "norm_problem.h"

namespace convstep {

template <class Type> constexpr int kElements = sizeof(Vec128) / sizeof(typename Type::Bits);

template <class Type> CS_DEVICE float element_of(const Vec128 &vec, int index) {
  if constexpr (kElements<Type> == 4)
    return Type::widen(vec.word[index]);
  else
    return index % 2 ? Type::widen_high(vec.word[index / 2]) : Type::widen(vec.word[index / 2]);
}

template <class Type> CS_DEVICE Vec128 round_vector(const float (&values)[kElements<Type>]) {
  Vec128 vec;
  CS_UNROLL
  for (int i = 0; i < 4; i++)
    if constexpr (kElements<Type> == 4)
      vec.word[i] = Type::round(values[i]);
    else
      vec.word[i] = Type::round_two(values[2 * i], values[2 * i + 1]);
  return vec;
}

// Widens whole, aligned vectors of `Type`.
template <class Type, int Count>
CS_DEVICE void load_floats(float (&values)[Count], const void *data, int64_t first) {
  const Vec128 *from =
      reinterpret_cast<const Vec128 *>(static_cast<const typename Type::Bits *>(data) + first);
  CS_UNROLL
  for (int i = 0; i < Count / kElements<Type>; i++) {
    const Vec128 vec = from[i];
    CS_UNROLL
    for (int j = 0; j < kElements<Type>; j++)
      values[i * kElements<Type> + j] = element_of<Type>(vec, j);
  }
}

template <class Type>
CS_DEVICE float parameter_at(const cs_parameter &from, float absent, int64_t batch, int channel) {
  return from.data ? load_parameter<Type>(from.data, from.dtype, batch * from.batch + channel * from.channel)
                   : absent;
}

// One branch for all of them.
template <int Count> CS_DEVICE void activate(float (&values)[Count], bool with_silu) {
  if (with_silu) {
    CS_UNROLL
    for (float &value : values)
      value = silu(value);
  }
}

} // namespace convstep
