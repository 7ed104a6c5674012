/* The cores and caches that this process may use. */
#include <hwloc.h>
#include <limits.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cpu.h"

/* The numbers at the start of a file, or zeros: cgroups write "max" or -1 for no limit. */
static void read_numbers(const char *folder, const char *name, long numbers[2]) {
  char path[PATH_MAX + 32], text[64] = "", *rest = NULL;
  (void)snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "re");
  if (file) {
    if (!fgets(text, sizeof text, file))
      text[0] = '\0';
    (void)fclose(file);
  }
  numbers[0] = strtol(text, &rest, 10);
  numbers[1] = strtol(rest, NULL, 10);
}

/* A group is also bound by every group above it. */
static int quota_of_group(const char *root, const char *mount, const char *group, bool version_2) {
  char folder[PATH_MAX];
  int64_t least = INT_MAX;
  (void)snprintf(folder, sizeof folder, "%s%s%s", root, mount, group);
  for (const size_t top = strlen(root) + strlen(mount); strlen(folder) >= top; *strrchr(folder, '/') = '\0') {
    long quota[2], period[2];
    read_numbers(folder, version_2 ? "cpu.max" : "cpu.cfs_quota_us", quota);
    if (version_2)
      period[0] = quota[1];
    else
      read_numbers(folder, "cpu.cfs_period_us", period);
    if (quota[0] > 0 && period[0] > 0)
      least = cs_min(least, cs_max(quota[0] / period[0], 1));
  }
  return (int)least;
}

int cs_cpu_quota(const char *root) {
  char line[PATH_MAX];
  int64_t least = INT_MAX;
  (void)snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
  FILE *groups = fopen(line, "re");
  if (!groups)
    return INT_MAX;
  while (fgets(line, sizeof line, groups)) { /* id:controllers:group */
    char *rest = line;
    (void)strsep(&rest, ":");
    char *controllers = strsep(&rest, ":");
    const char *group = strsep(&rest, "\n");
    if (group && !*controllers)
      least = cs_min(least, quota_of_group(root, "/sys/fs/cgroup", group, true));
    for (const char *name; group && (name = strsep(&controllers, ","));)
      if (strcmp(name, "cpu") == 0)
        least = cs_min(least, quota_of_group(root, "/sys/fs/cgroup/cpu", group, false));
  }
  (void)fclose(groups);
  return (int)least;
}

/* Once OpenMP binds its threads, a thread's own mask is one place, and the team's is all of them. */
static bool read_mask(hwloc_topology_t topology, hwloc_bitmap_t mask) {
  enum { MAX_PLACE = 4096 };
  int ids[MAX_PLACE];
  if (omp_get_num_places() == 0)
    return hwloc_get_cpubind(topology, mask, HWLOC_CPUBIND_THREAD) == 0;
  for (int place = 0; place < omp_get_num_places(); place++) {
    const int count = omp_get_place_num_procs(place);
    if (count > MAX_PLACE)
      return false;
    omp_get_place_proc_ids(place, ids);
    for (int i = 0; i < count; i++)
      (void)hwloc_bitmap_set(mask, (unsigned)ids[i]);
  }
  return true;
}

static int count_cores(hwloc_topology_t topology) {
  int cores = 0;
  hwloc_bitmap_t mask = hwloc_bitmap_alloc();
  if (mask && read_mask(topology, mask))
    for (hwloc_obj_t core = NULL;
         (core = hwloc_get_next_obj_covering_cpuset_by_type(topology, mask, HWLOC_OBJ_CORE, core));)
      cores++;
  hwloc_bitmap_free(mask);
  return cores ? cores : omp_get_num_procs();
}

/* Virtual machines and some Arm systems report no caches. */
static int64_t cache_bytes(hwloc_topology_t topology, hwloc_obj_type_t level, int64_t otherwise) {
  const struct hwloc_obj *cache = hwloc_get_obj_by_type(topology, level, 0);
  return cache && cache->attr->cache.size ? (int64_t)cache->attr->cache.size : otherwise;
}

convstep_status cs_read_topology(convstep_context *context, cs_processor *processor) {
  hwloc_topology_t topology;
  if (hwloc_topology_init(&topology) != 0)
    return cs_fail(CONVSTEP_ERROR_MEMORY, "no memory for the processor's topology");
  if (hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING) != 0 ||
      hwloc_topology_load(topology) != 0) {
    hwloc_topology_destroy(topology);
    return cs_fail(CONVSTEP_ERROR_UNAVAILABLE, "hwloc cannot read the processor's topology");
  }
  processor->l1_bytes = cache_bytes(topology, HWLOC_OBJ_L1CACHE, 32 << 10);
  processor->l2_bytes = cache_bytes(topology, HWLOC_OBJ_L2CACHE, 512 << 10);
  processor->last_cache_bytes = cache_bytes(topology, HWLOC_OBJ_L3CACHE, 8 << 20);

  const int cores = count_cores(topology);
  const int wanted = context->threads            ? context->threads
                     : getenv("OMP_NUM_THREADS") ? omp_get_max_threads()
                                                 : cores;
  context->threads = (int)cs_min(wanted, cs_min(omp_get_num_procs(), cs_cpu_quota("")));

  hwloc_obj_t package = hwloc_get_obj_by_type(topology, HWLOC_OBJ_PACKAGE, 0);
  const char *model = package ? hwloc_obj_get_info_by_name(package, "CPUModel") : NULL;
  (void)snprintf(context->hardware, sizeof context->hardware,
                 "%.80s, %d cores, %d KiB L1, %d KiB L2, %d MiB L3", model ? model : "processor", cores,
                 (int)(processor->l1_bytes >> 10), (int)(processor->l2_bytes >> 10),
                 (int)(processor->last_cache_bytes >> 20));
  hwloc_topology_destroy(topology);
  return CONVSTEP_OK;
}
