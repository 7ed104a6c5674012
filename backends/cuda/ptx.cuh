// PTX that every supported card has, under readable names. Shared memory goes by 32-bit address.
#pragma once

#include <stdint.h>

#define CS_DEVICE __device__ __forceinline__
#define CS_UNROLL _Pragma("unroll")

namespace convstep {

constexpr int kWarp = 32;
constexpr int kVecElements = 8; // 16-bit elements in a Vec128
constexpr unsigned kAllLanes = ~0U;

// Sixteen bytes: eight 16-bit elements, or a thread's share of four 8 x 8 matrices.
struct alignas(16) Vec128 {
  uint32_t word[4];
};

// The shuffle tells ptxas that the value is uniform across the warp, so it may live in a uniform register.
CS_DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }
CS_DEVICE int lane_index() { return threadIdx.x % kWarp; }

// The same, but opaque to the compiler. Addresses made from lane_index() are hoisted out of the main loop and
// hold registers all through it; those made from this are computed where they are used.
CS_DEVICE int fresh_lane_index() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane % kWarp;
}

// A named barrier. All threads that take part must come to the same call.
template <int Id, int Threads> CS_DEVICE void sync_threads() {
  asm volatile("bar.sync %0, %1;" ::"n"(Id), "n"(Threads) : "memory");
}

CS_DEVICE uint32_t shared_address(const void *pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <class T> CS_DEVICE T *shared_pointer(uint32_t address) {
  return static_cast<T *>(__cvta_shared_to_generic(address));
}

// pointer += elements. The compiler would turn a run of such additions in C++ into a table of offsets, for
// which there are no registers.
template <class T> CS_DEVICE void advance(T *&pointer, int64_t elements) {
  asm("add.s64 %0, %0, %1;" : "+l"(pointer) : "l"(elements * static_cast<int64_t>(sizeof(T))));
}

// No load in this backend may be ld.global.nc or __ldg(). Those promise that the data is constant for the
// kernel's whole life, and a kernel starts while the one before it may still be writing.
//
// The result fills a 32-bit register. The compiler would widen a 16-bit one at once, and so stall on the
// load.
CS_DEVICE uint32_t load_element(const uint16_t *from) {
  uint32_t element;
  asm volatile("ld.global.u16 %0, [%1];" : "=r"(element) : "l"(from) : "memory");
  return element;
}

// An fp32 element, as the two halves from `from` on.
CS_DEVICE uint32_t load_word(const uint16_t *from) {
  uint32_t word;
  asm volatile("ld.global.b32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
  return word;
}

CS_DEVICE Vec128 load_vec(const uint16_t *from) {
  Vec128 vec;
  asm volatile("ld.global.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(vec.word[0]), "=r"(vec.word[1]), "=r"(vec.word[2]), "=r"(vec.word[3])
               : "l"(from)
               : "memory");
  return vec;
}

// The low half of `word`.
CS_DEVICE void store_element(uint16_t *to, uint32_t word) {
  asm volatile("st.global.u16 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

CS_DEVICE void store_word(uint16_t *to, uint32_t word) {
  asm volatile("st.global.b32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

CS_DEVICE Vec128 load_shared(uint32_t address) {
  Vec128 vec;
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(vec.word[0]), "=r"(vec.word[1]), "=r"(vec.word[2]), "=r"(vec.word[3])
               : "r"(address)
               : "memory");
  return vec;
}

CS_DEVICE void store_shared(uint32_t address, const Vec128 &vec) {
  asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(vec.word[0]), "r"(vec.word[1]),
               "r"(vec.word[2]), "r"(vec.word[3])
               : "memory");
}

CS_DEVICE uint32_t load_shared_word(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

CS_DEVICE void store_shared_word(uint32_t address, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

CS_DEVICE uint16_t load_shared_element(uint32_t address) {
  uint16_t element;
  asm volatile("ld.shared.b16 %0, [%1];" : "=h"(element) : "r"(address) : "memory");
  return element;
}

CS_DEVICE void store_shared_element(uint32_t address, uint16_t element) {
  asm volatile("st.shared.b16 [%0], %1;" ::"r"(address), "h"(element) : "memory");
}

// ldmatrix of four 8 x 8 matrices. Lane 8m + i gives the address of row i of matrix m.
template <bool Transposed> CS_DEVICE Vec128 load_matrices(uint32_t address) {
  Vec128 vec;
  if constexpr (Transposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(vec.word[0]), "=r"(vec.word[1]), "=r"(vec.word[2]), "=r"(vec.word[3])
                 : "r"(address)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(vec.word[0]), "=r"(vec.word[1]), "=r"(vec.word[2]), "=r"(vec.word[3])
                 : "r"(address)
                 : "memory");
  return vec;
}

// cp.async of 16 bytes.
CS_DEVICE void copy_async(uint32_t to, const void *from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

CS_DEVICE void copy_async_or_zeros(uint32_t to, const void *from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0)
               : "memory");
}

// For data that this kernel will not read again: it bypasses L1, and is the first to leave L2.
CS_DEVICE void store_past_caches(void *to, const Vec128 &vec) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("st.global.L1::no_allocate.L2::cache_hint.v4.b32 [%0], {%1,%2,%3,%4}, %5;" ::"l"(to),
               "r"(vec.word[0]), "r"(vec.word[1]), "r"(vec.word[2]), "r"(vec.word[3]), "l"(policy)
               : "memory");
}

CS_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending> CS_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

CS_DEVICE void prefetch_to_l2(const void *address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Under programmatic dependent launch a kernel starts while the one before it still runs. So a thread may
// touch global memory, prefetches aside, only after it has called this or has waited for a thread that has.
// The call also lets the next kernel start, whose prologue thus overlaps with this one but no earlier one.
CS_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

template <int RowBytes>
constexpr uint32_t kSwizzleMask = RowBytes == 128  ? 0x70
                                  : RowBytes == 64 ? 0x30
                                  : RowBytes == 32 ? 0x10
                                                   : 0;

// Where byte `offset` of a dense array of RowBytes-wide rows lies under the hardware's swizzle for that
// width, which spreads a column of 16-byte vectors over all banks. Other widths are not swizzled.
template <int RowBytes> CS_DEVICE uint32_t swizzled(uint32_t offset) {
  return offset ^ (offset >> 3 & kSwizzleMask<RowBytes>);
}

} // namespace convstep
