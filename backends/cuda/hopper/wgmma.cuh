// wgmma, the tensor-core instruction of a warpgroup, for every N that is a multiple of 16.
#pragma once

#include "../element.cuh"

namespace convstep {

// The descriptor of an operand in shared memory: swizzled 64-byte rows, of which each eight are contiguous.
// The hardware applies the swizzle to the final address. So an operand may start at any row, and its eights
// may be any number of rows apart, which is what lets a tap be a mere offset into a halo tile.
struct Operand {
  uint32_t low, high;

  CS_DEVICE Operand(uint32_t address, int rows_apart) {
    constexpr uint32_t kUnusedLeadingOffset = 1U << 16, kSwizzle64 = 2U << 30;
    low = (address & 0x3ffff) >> 4 | kUnusedLeadingOffset;
    high = rows_apart * 4 | kSwizzle64;
  }

  // The 16 channels in one half of the rows from `row` on.
  CS_DEVICE uint64_t at(int row, int half) const { return uint64_t{high} << 32 | (low + row * 4 + half * 2); }
};

CS_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
CS_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending> CS_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler cannot see that the accumulators depend on wgmma_wait(). This keeps their uses on their side
// of it.
template <int Count> CS_DEVICE void pin(float (&accumulators)[Count]) {
  CS_UNROLL
  for (int i = 0; i < Count; i++)
    asm volatile("" : "+f"(accumulators[i])::"memory");
}

// accumulators (64 x N) = a (64 x 16) * b (N x 16)^T, plus the accumulators so far if `accumulates`. In TF32
// the same 32 bytes of a row are 8 channels.
template <class Type, int N>
CS_DEVICE void wgmma(float *accumulators, uint64_t a, uint64_t b, int accumulates);

// Inline assembly needs its operands spelled out: %0 to %2 are a, b and accumulates, and the accumulators
// follow.
#define CS_ACCUMULATORS_16(F, G) F(3, 4, 5, 6, 7, 8, 9, 10)
#define CS_ACCUMULATORS_32(F, G) CS_ACCUMULATORS_16(F, G) G(11, 12, 13, 14, 15, 16, 17, 18)
#define CS_ACCUMULATORS_48(F, G) CS_ACCUMULATORS_32(F, G) G(19, 20, 21, 22, 23, 24, 25, 26)
#define CS_ACCUMULATORS_64(F, G) CS_ACCUMULATORS_48(F, G) G(27, 28, 29, 30, 31, 32, 33, 34)
#define CS_ACCUMULATORS_80(F, G) CS_ACCUMULATORS_64(F, G) G(35, 36, 37, 38, 39, 40, 41, 42)
#define CS_ACCUMULATORS_96(F, G) CS_ACCUMULATORS_80(F, G) G(43, 44, 45, 46, 47, 48, 49, 50)
#define CS_ACCUMULATORS_112(F, G) CS_ACCUMULATORS_96(F, G) G(51, 52, 53, 54, 55, 56, 57, 58)
#define CS_ACCUMULATORS_128(F, G) CS_ACCUMULATORS_112(F, G) G(59, 60, 61, 62, 63, 64, 65, 66)
#define CS_ACCUMULATORS_144(F, G) CS_ACCUMULATORS_128(F, G) G(67, 68, 69, 70, 71, 72, 73, 74)
#define CS_ACCUMULATORS_160(F, G) CS_ACCUMULATORS_144(F, G) G(75, 76, 77, 78, 79, 80, 81, 82)
#define CS_ACCUMULATORS_176(F, G) CS_ACCUMULATORS_160(F, G) G(83, 84, 85, 86, 87, 88, 89, 90)
#define CS_ACCUMULATORS_192(F, G) CS_ACCUMULATORS_176(F, G) G(91, 92, 93, 94, 95, 96, 97, 98)
#define CS_ACCUMULATORS_208(F, G) CS_ACCUMULATORS_192(F, G) G(99, 100, 101, 102, 103, 104, 105, 106)
#define CS_ACCUMULATORS_224(F, G) CS_ACCUMULATORS_208(F, G) G(107, 108, 109, 110, 111, 112, 113, 114)
#define CS_ACCUMULATORS_240(F, G) CS_ACCUMULATORS_224(F, G) G(115, 116, 117, 118, 119, 120, 121, 122)
#define CS_ACCUMULATORS_256(F, G) CS_ACCUMULATORS_240(F, G) G(123, 124, 125, 126, 127, 128, 129, 130)
#define CS_FIRST_NAMES(a, b, c, d, e, f, g, h) "%" #a ",%" #b ",%" #c ",%" #d ",%" #e ",%" #f ",%" #g ",%" #h
#define CS_NEXT_NAMES(...) "," CS_FIRST_NAMES(__VA_ARGS__)
#define CS_ACCUMULATOR(operand) , "+f"(accumulators[(operand)-3])
#define CS_OPERANDS(a, b, c, d, e, f, g, h)                                                                  \
  CS_ACCUMULATOR(a)                                                                                          \
  CS_ACCUMULATOR(b)                                                                                          \
  CS_ACCUMULATOR(c) CS_ACCUMULATOR(d) CS_ACCUMULATOR(e) CS_ACCUMULATOR(f) CS_ACCUMULATOR(g) CS_ACCUMULATOR(h)

#define CS_DEFINE_WGMMA(Type, type, N, K, untransposed)                                                      \
  template <> CS_DEVICE void wgmma<Type, N>(float *accumulators, uint64_t a, uint64_t b, int accumulates) {  \
    asm volatile("{\n\t.reg .pred accumulates;\n\tsetp.ne.b32 accumulates, %2, 0;\n\t"                       \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k" #K ".f32." type "." type                         \
                 " {" CS_ACCUMULATORS_##N(                                                                   \
                     CS_FIRST_NAMES, CS_NEXT_NAMES) "}, %0, %1, accumulates, 1, 1" untransposed ";\n\t}"     \
                 : "+l"(a), "+l"(b), "+r"(accumulates)CS_ACCUMULATORS_##N(CS_OPERANDS, CS_OPERANDS));        \
  }
#define CS_WGMMA(N)                                                                                          \
  CS_DEFINE_WGMMA(Bf16, "bf16", N, 16, ", 0, 0")                                                             \
  CS_DEFINE_WGMMA(F16, "f16", N, 16, ", 0, 0") CS_DEFINE_WGMMA(F32, "tf32", N, 8, "")

// clang-format off
CS_WGMMA(16)  CS_WGMMA(32)  CS_WGMMA(48)  CS_WGMMA(64)  CS_WGMMA(80)  CS_WGMMA(96)  CS_WGMMA(112) CS_WGMMA(128)
CS_WGMMA(144) CS_WGMMA(160) CS_WGMMA(176) CS_WGMMA(192) CS_WGMMA(208) CS_WGMMA(224) CS_WGMMA(240) CS_WGMMA(256)
// clang-format on

} // namespace convstep
