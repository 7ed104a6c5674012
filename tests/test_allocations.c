/* Each allocation fails in turn. The linker sends the library's calls here: see CMakeLists.txt.
 * A call into hwloc fails as a whole, since hwloc itself crashes on a third of its own failed allocations. */
#include <errno.h>
#include <hwloc.h>
#include <stdio.h>
#include <string.h>

#include "kernels.h"

/* Of this thread. Allocations count from 1, and `held` is how many have not been given back. */
static _Thread_local struct { int made, failing, held; } heap;

static bool fails(void) {
  if (++heap.made != heap.failing)
    return false;
  errno = ENOMEM;
  return true;
}

static void *hold(void *memory) {
  heap.held += memory != NULL;
  return memory;
}

#define WRAP(type, name, ...)                                                                                \
  type real_##name(__VA_ARGS__) __asm__("__real_" #name);                                                    \
  type wrap_##name(__VA_ARGS__) __asm__("__wrap_" #name);                                                    \
  type wrap_##name(__VA_ARGS__)

WRAP(void *, malloc, size_t bytes) { return fails() ? NULL : hold(real_malloc(bytes)); }
WRAP(void *, calloc, size_t count, size_t size) { return fails() ? NULL : hold(real_calloc(count, size)); }
WRAP(FILE *, fopen, const char *path, const char *mode) { return fails() ? NULL : real_fopen(path, mode); }

WRAP(int, posix_memalign, void **memory, size_t alignment, size_t bytes) {
  const int error = fails() ? ENOMEM : real_posix_memalign(memory, alignment, bytes);
  heap.held += !error;
  return error;
}

WRAP(void, free, void *memory) {
  heap.held -= memory != NULL;
  real_free(memory);
}

WRAP(int, hwloc_topology_init, hwloc_topology_t *topology) {
  const int result = fails() ? -1 : real_hwloc_topology_init(topology);
  heap.held += result == 0;
  return result;
}

WRAP(int, hwloc_topology_load, hwloc_topology_t topology) {
  return fails() ? -1 : real_hwloc_topology_load(topology);
}

WRAP(void, hwloc_topology_destroy, hwloc_topology_t topology) {
  heap.held--;
  real_hwloc_topology_destroy(topology);
}

WRAP(hwloc_bitmap_t, hwloc_bitmap_alloc, void) { return fails() ? NULL : hold(real_hwloc_bitmap_alloc()); }

WRAP(void, hwloc_bitmap_free, hwloc_bitmap_t bitmap) {
  heap.held -= bitmap != NULL;
  real_hwloc_bitmap_free(bitmap);
}

WRAP(int, hwloc_get_cpubind, hwloc_topology_t topology, hwloc_bitmap_t mask, int flags) {
  return fails() ? -1 : real_hwloc_get_cpubind(topology, mask, flags);
}

static convstep_status create_and_allocate(convstep_backend backend) {
  convstep_context *context = NULL;
  void *memory = NULL;
  CS_TRY(convstep_context_create(&(convstep_context_options){sizeof(convstep_context_options), backend},
                                 &context));
  const convstep_status status = convstep_alloc(context, 1000, &memory);
  must(convstep_free(context, memory));
  convstep_context_destroy(context);
  return status;
}

Test(allocations, each_failure_is_a_status_and_leaks_nothing) {
  for (convstep_backend backend = CONVSTEP_BACKEND_CPU; backend <= CONVSTEP_BACKEND_REFERENCE; backend++) {
    heap.made = heap.failing = heap.held = 0;
    cr_assert_eq(create_and_allocate(backend), CONVSTEP_OK);
    const int count = heap.made, leaked = heap.held;
    cr_assert(count >= 2 && leaked == 0, "backend %d: %d allocations, %d leaked", backend, count, leaked);
    for (int failing = 1; failing <= count; failing++) {
      heap.made = heap.held = 0;
      heap.failing = failing;
      const convstep_status status = create_and_allocate(backend);
      const int held = heap.held;
      heap.failing = 0;
      cr_expect(status == CONVSTEP_ERROR_MEMORY && strstr(convstep_last_error(), "no memory") && held == 0,
                "backend %d, allocation %d of %d: status %d, %d leaked", backend, failing, count, status,
                held);
    }
  }
}

Test(allocations, plans_steps_and_packing_make_none) {
  trial trials[] = {conv3d_trial(&(conv3d_case){1, 32, 32, 2, 24, 48, .math = CONVSTEP_MATH_FAST}),
                    conv3d_trial(&(conv3d_case){1, 8, 8, 1, 4, 4, .packed = true}),
                    conv1d_trial(&(conv1d_case){99, 2048}), norm_trial(&(norm_case){1, 8, 1, 2, 3}),
                    norm_trial(&(norm_case){1, 8, 1, 2, 3, .groups = 2})};
  for (trial *t = trials; t < trials + CS_COUNT(trials); t++) {
    EACH_KERNEL(k, t->operation) {
      if (k->backend != CONVSTEP_BACKEND_CPU)
        continue;
      staged s;
      heap.made = 0;
      must(stage(k->context, t, &s));
      run_staged(&s);
      const int made = heap.made, by_staging = (s.workspace != NULL) + (s.packed_buffer != NULL);
      cr_expect_eq(made, by_staging, "trial %d on %s", (int)(t - trials), k->name);
      unstage(&s);
    }
    trial_free(t);
  }
}
