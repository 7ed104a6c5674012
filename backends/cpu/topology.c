/* The cores and caches that this process may use. */
#include <errno.h>
#include <fcntl.h>
#include <hwloc.h>
#include <limits.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cpu.h"

/* Empty if there is no such file. stdio would allocate, and a failure of that would look like no limit. */
static void read_text(const char *folder, const char *name, char *text, size_t size) {
  char path[PATH_MAX + 32];
  (void)snprintf(path, sizeof path, "%s/%s", folder, name);
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  size_t length = 0;
  if (file >= 0) {
    for (ssize_t got; (got = read(file, text + length, size - 1 - length)) > 0;)
      length += (size_t)got;
    (void)close(file);
  }
  text[length] = '\0';
}

/* The numbers at the start of a file, or zeros: cgroups write "max" or -1 for no limit. */
static void read_numbers(const char *folder, const char *name, long numbers[2]) {
  char text[64], *rest = NULL;
  read_text(folder, name, text, sizeof text);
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
  char text[4 * PATH_MAX], *lines = text;
  int64_t least = INT_MAX;
  read_text(root, "proc/self/cgroup", text, sizeof text);
  for (char *group; (group = strsep(&lines, "\n"));) { /* id:controllers:group */
    (void)strsep(&group, ":");
    char *controllers = strsep(&group, ":");
    if (group && !*controllers)
      least = cs_min(least, quota_of_group(root, "/sys/fs/cgroup", group, true));
    for (const char *name; group && (name = strsep(&controllers, ","));)
      if (strcmp(name, "cpu") == 0)
        least = cs_min(least, quota_of_group(root, "/sys/fs/cgroup/cpu", group, false));
  }
  return (int)least;
}

void cs_size_team(convstep_context *context, int cores) {
  const int asked = context->threads            ? context->threads
                    : getenv("OMP_NUM_THREADS") ? omp_get_max_threads()
                                                : 0;
  context->callers_threads = asked;
  context->threads = (int)cs_min(asked ? asked : cores, cs_min(omp_get_num_procs(), cs_cpu_quota("")));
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
      if (hwloc_bitmap_set(mask, (unsigned)ids[i]) != 0)
        return false;
  }
  return true;
}

/* Zero if memory ran out. */
static int count_cores(hwloc_topology_t topology) {
  int cores = 0;
  hwloc_bitmap_t mask = hwloc_bitmap_alloc();
  errno = 0;
  const bool known = mask && read_mask(topology, mask), starved = !mask || (!known && errno == ENOMEM);
  for (hwloc_obj_t core = NULL;
       known && (core = hwloc_get_next_obj_covering_cpuset_by_type(topology, mask, HWLOC_OBJ_CORE, core));)
    cores++;
  hwloc_bitmap_free(mask);
  return starved ? 0 : cores ? cores : omp_get_num_procs();
}

/* Virtual machines and some Arm systems report no caches. */
static int64_t cache_bytes(hwloc_topology_t topology, hwloc_obj_type_t level, int64_t otherwise) {
  const struct hwloc_obj *cache = hwloc_get_obj_by_type(topology, level, 0);
  return cache && cache->attr->cache.size ? (int64_t)cache->attr->cache.size : otherwise;
}

static convstep_status no_memory(void) {
  return cs_fail(CONVSTEP_ERROR_MEMORY, "no memory for the processor's topology");
}

static convstep_status load(hwloc_topology_t topology, convstep_context *context, cs_processor *processor) {
  errno = 0;
  if (hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING) != 0 ||
      hwloc_topology_load(topology) != 0)
    return errno == ENOMEM
               ? no_memory()
               : cs_fail(CONVSTEP_ERROR_UNAVAILABLE, "hwloc cannot read the processor's topology");
  processor->l2_bytes = cache_bytes(topology, HWLOC_OBJ_L2CACHE, 512 << 10);
  processor->last_cache_bytes = cache_bytes(topology, HWLOC_OBJ_L3CACHE, 8 << 20);

  const int cores = count_cores(topology);
  if (cores == 0)
    return no_memory();
  cs_size_team(context, cores);

  hwloc_obj_t package = hwloc_get_obj_by_type(topology, HWLOC_OBJ_PACKAGE, 0);
  const char *model = package ? hwloc_obj_get_info_by_name(package, "CPUModel") : NULL;
  (void)snprintf(context->hardware, sizeof context->hardware, "%.80s, %d cores, %d KiB L2, %d MiB L3",
                 model ? model : "processor", cores, (int)(processor->l2_bytes >> 10),
                 (int)(processor->last_cache_bytes >> 20));
  return CONVSTEP_OK;
}

convstep_status cs_read_topology(convstep_context *context, cs_processor *processor) {
  hwloc_topology_t topology;
  if (hwloc_topology_init(&topology) != 0)
    return no_memory();
  const convstep_status status = load(topology, context, processor);
  hwloc_topology_destroy(topology);
  return status;
}
