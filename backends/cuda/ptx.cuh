// PTX that every supported card has, under readable names. Shared memory goes by 32-bit address.
#pragma once

#include <stdint.h>

#define CS_DEVICE __device__ __forceinline__
#define CS_UNROLL _Pragma("unroll")

namespace convstep {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = ~0U;

// Sixteen bytes: eight 16-bit elements, or a thread's share of four 8 x 8 matrices.
struct alignas(16) Vec128 {
  uint32_t word[4];
};

// The shuffle tells the compiler that all lanes have the same.
CS_DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }
CS_DEVICE int lane_index() { return threadIdx.x % kWarp; }

// Read anew, so that addresses made from it are not kept in registers through the main loop.
CS_DEVICE int fresh_lane_index() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane % kWarp;
}

// All that take part must come to the same call.
template <int Id, int Threads> CS_DEVICE void sync_threads() {
  asm volatile("bar.sync %0, %1;" ::"n"(Id), "n"(Threads) : "memory");
}

CS_DEVICE uint32_t shared_address(const void *pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <class T> CS_DEVICE T *shared_pointer(uint32_t address) {
  return static_cast<T *>(__cvta_shared_to_generic(address));
}

// Into a whole register. Given 16 bits, the compiler widens them at once, and so waits for the load.
CS_DEVICE uint32_t load_element(const uint16_t *from) {
  uint32_t element;
  asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(element) : "l"(from));
  return element;
}

CS_DEVICE Vec128 load_quad(const uint16_t *from) {
  Vec128 q;
  asm volatile("ld.global.nc.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(q.word[0]), "=r"(q.word[1]), "=r"(q.word[2]), "=r"(q.word[3])
               : "l"(from));
  return q;
}

CS_DEVICE Vec128 load_shared(uint32_t address) {
  Vec128 q;
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(q.word[0]), "=r"(q.word[1]), "=r"(q.word[2]), "=r"(q.word[3])
               : "r"(address)
               : "memory");
  return q;
}

CS_DEVICE void store_shared(uint32_t address, const Vec128 &q) {
  asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(q.word[0]), "r"(q.word[1]),
               "r"(q.word[2]), "r"(q.word[3])
               : "memory");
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

// Lane 8m + i gives the address of row i of matrix m.
template <bool Transposed> CS_DEVICE Vec128 load_matrices(uint32_t address) {
  Vec128 q;
  if constexpr (Transposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(q.word[0]), "=r"(q.word[1]), "=r"(q.word[2]), "=r"(q.word[3])
                 : "r"(address)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(q.word[0]), "=r"(q.word[1]), "=r"(q.word[2]), "=r"(q.word[3])
                 : "r"(address)
                 : "memory");
  return q;
}

// Sixteen bytes.
CS_DEVICE void copy_async(uint32_t to, const void *from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

CS_DEVICE void copy_async_or_zeros(uint32_t to, const void *from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0)
               : "memory");
}

// Leaves the caches to what will be read again.
CS_DEVICE void store_past_caches(void *to, const Vec128 &q) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("st.global.L1::no_allocate.L2::cache_hint.v4.b32 [%0], {%1,%2,%3,%4}, %5;" ::"l"(to),
               "r"(q.word[0]), "r"(q.word[1]), "r"(q.word[2]), "r"(q.word[3]), "l"(policy)
               : "memory");
}

CS_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending> CS_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

CS_DEVICE void prefetch_to_l2(const void *address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Under programmatic dependent launch a kernel starts while the one before it still runs, so every access
// that counts must follow this. The next kernel is let in only afterwards: whatever it does before its own
// wait can then overlap with this kernel alone, never with an earlier one.
CS_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Where byte `offset` of a dense array of RowBytes-wide rows lies under the hardware's swizzle for that
// width, which spreads a column of 16-byte pieces over all banks. Other widths need and get none.
template <int RowBytes> CS_DEVICE uint32_t swizzled(uint32_t offset) {
  constexpr uint32_t kMask = RowBytes == 128 ? 0x70 : RowBytes == 64 ? 0x30 : RowBytes == 32 ? 0x10 : 0;
  return offset ^ (offset >> 3 & kMask);
}

} // namespace convstep
