// The warpgroup matrix instruction, for every width that is a multiple of 16.
#pragma once

#include "../element.cuh"

namespace convstep {

// An operand of swizzled 64-byte rows in shared memory, in groups of eight rows. The hardware swizzles the
// address that it has computed, so an operand may start at any row and its groups may be any rows apart.
struct Operand {
  uint32_t low, high;

  CS_DEVICE Operand(uint32_t address, int group_rows) {
    constexpr uint32_t kUnusedLeadingOffset = 1U << 16, kSwizzle64 = 2U << 30;
    low = (address & 0x3ffff) >> 4 | kUnusedLeadingOffset;
    high = group_rows * 4 | kSwizzle64;
  }

  // The 16 channels in one half of the rows from `row` on.
  CS_DEVICE uint64_t at(int row, int half) const { return uint64_t{high} << 32 | (low + row * 4 + half * 2); }
};

CS_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
CS_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending> CS_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving a use of the sums across a wait, which it cannot see them depend on.
template <int Count> CS_DEVICE void pin(float (&sums)[Count]) {
  CS_UNROLL
  for (int i = 0; i < Count; i++)
    asm volatile("" : "+f"(sums[i])::"memory");
}

// sums (64 x N) = a (64 x 16) * b (N x 16)^T, plus the sums so far if `adds`
template <class Type, int N> CS_DEVICE void wgmma(float *sums, uint64_t a, uint64_t b, int adds);

// Inline assembly needs its operands spelled out: %0 to %2 are a, b and adds, and the sums follow.
#define CS_SUMS_16(F, G) F(3, 4, 5, 6, 7, 8, 9, 10)
#define CS_SUMS_32(F, G) CS_SUMS_16(F, G) G(11, 12, 13, 14, 15, 16, 17, 18)
#define CS_SUMS_48(F, G) CS_SUMS_32(F, G) G(19, 20, 21, 22, 23, 24, 25, 26)
#define CS_SUMS_64(F, G) CS_SUMS_48(F, G) G(27, 28, 29, 30, 31, 32, 33, 34)
#define CS_SUMS_80(F, G) CS_SUMS_64(F, G) G(35, 36, 37, 38, 39, 40, 41, 42)
#define CS_SUMS_96(F, G) CS_SUMS_80(F, G) G(43, 44, 45, 46, 47, 48, 49, 50)
#define CS_SUMS_112(F, G) CS_SUMS_96(F, G) G(51, 52, 53, 54, 55, 56, 57, 58)
#define CS_SUMS_128(F, G) CS_SUMS_112(F, G) G(59, 60, 61, 62, 63, 64, 65, 66)
#define CS_SUMS_144(F, G) CS_SUMS_128(F, G) G(67, 68, 69, 70, 71, 72, 73, 74)
#define CS_SUMS_160(F, G) CS_SUMS_144(F, G) G(75, 76, 77, 78, 79, 80, 81, 82)
#define CS_SUMS_176(F, G) CS_SUMS_160(F, G) G(83, 84, 85, 86, 87, 88, 89, 90)
#define CS_SUMS_192(F, G) CS_SUMS_176(F, G) G(91, 92, 93, 94, 95, 96, 97, 98)
#define CS_SUMS_208(F, G) CS_SUMS_192(F, G) G(99, 100, 101, 102, 103, 104, 105, 106)
#define CS_SUMS_224(F, G) CS_SUMS_208(F, G) G(107, 108, 109, 110, 111, 112, 113, 114)
#define CS_SUMS_240(F, G) CS_SUMS_224(F, G) G(115, 116, 117, 118, 119, 120, 121, 122)
#define CS_SUMS_256(F, G) CS_SUMS_240(F, G) G(123, 124, 125, 126, 127, 128, 129, 130)
#define CS_FIRST_NAMES(a, b, c, d, e, f, g, h) "%" #a ",%" #b ",%" #c ",%" #d ",%" #e ",%" #f ",%" #g ",%" #h
#define CS_NEXT_NAMES(...) "," CS_FIRST_NAMES(__VA_ARGS__)
#define CS_SUM(operand) , "+f"(sums[(operand)-3])
#define CS_OPERANDS(a, b, c, d, e, f, g, h)                                                                  \
  CS_SUM(a) CS_SUM(b) CS_SUM(c) CS_SUM(d) CS_SUM(e) CS_SUM(f) CS_SUM(g) CS_SUM(h)

#define CS_DEFINE_WGMMA(Type, type, N)                                                                       \
  template <> CS_DEVICE void wgmma<Type, N>(float *sums, uint64_t a, uint64_t b, int adds) {                 \
    asm volatile("{\n\t.reg .pred adds;\n\tsetp.ne.b32 adds, %2, 0;\n\t"                                     \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type                             \
                 " {" CS_SUMS_##N(CS_FIRST_NAMES, CS_NEXT_NAMES) "}, %0, %1, adds, 1, 1, 0, 0;\n\t}"         \
                 : "+l"(a), "+l"(b), "+r"(adds)CS_SUMS_##N(CS_OPERANDS, CS_OPERANDS));                       \
  }
#define CS_WGMMA(N) CS_DEFINE_WGMMA(Bf16, "bf16", N) CS_DEFINE_WGMMA(F16, "f16", N)

// clang-format off
CS_WGMMA(16)  CS_WGMMA(32)  CS_WGMMA(48)  CS_WGMMA(64)  CS_WGMMA(80)  CS_WGMMA(96)  CS_WGMMA(112) CS_WGMMA(128)
CS_WGMMA(144) CS_WGMMA(160) CS_WGMMA(176) CS_WGMMA(192) CS_WGMMA(208) CS_WGMMA(224) CS_WGMMA(240) CS_WGMMA(256)
// clang-format on

} // namespace convstep
