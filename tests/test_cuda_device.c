/* Machines that we do not have: two GPUs, an old card, an old driver. The linker sends the library's calls to
 * the CUDA runtime here, and they go on to the real one unless the test, which is a process of its own,
 * pretends. */
#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <string.h>

#include "../backends/cuda/device.h"
#include "kernels.h"

static struct {
  bool pretends;
  cudaError_t trouble;
  int driver, major;
  int chosen;        /* by cudaSetDevice */
  CUcontext current; /* which overrides that */
  bool started[2];
  int retained, worked_on;
} machine;

static CUcontext primary_of(int device) { return (CUcontext)&machine.started[device]; }
static int current_device(void) {
  return machine.current ? machine.current == primary_of(1) : machine.chosen;
}

/* ---- The driver ---- */

static CUresult get_current(CUcontext *context) { return *context = machine.current, CUDA_SUCCESS; }
static CUresult set_current(CUcontext context) { return machine.current = context, CUDA_SUCCESS; }
static CUresult get_device(CUdevice *device, int index) { return *device = index, CUDA_SUCCESS; }
static CUresult release(CUdevice device) { return machine.retained--, CUDA_SUCCESS; }

static CUresult retain(CUcontext *context, CUdevice device) {
  machine.retained++;
  *context = primary_of(device);
  return CUDA_SUCCESS;
}

static void *in_driver(const char *name) {
  const struct {
    const char *name;
    void *function;
  } all[] = {{"cuCtxGetCurrent", get_current},
             {"cuCtxSetCurrent", set_current},
             {"cuDeviceGet", get_device},
             {"cuDevicePrimaryCtxRetain", retain},
             {"cuDevicePrimaryCtxRelease", release}};
  for (int i = 0; i < CS_COUNT(all); i++)
    if (strcmp(name, all[i].name) == 0)
      return all[i].function;
  return NULL;
}

/* ---- The runtime ---- */

#define QUOTE(name) #name
#define SYMBOL(prefix, name) __asm__(prefix QUOTE(name)) /* after the headers have added a version to it */
#define PRETEND(name, parameters, arguments, ...)                                                            \
  cudaError_t real_##name parameters SYMBOL("__real_", name);                                                \
  cudaError_t wrap_##name parameters SYMBOL("__wrap_", name);                                                \
  cudaError_t wrap_##name parameters {                                                                       \
    if (!machine.pretends)                                                                                   \
      return real_##name arguments;                                                                          \
    __VA_ARGS__;                                                                                             \
    return machine.trouble;                                                                                  \
  }

// clang-format off
PRETEND(cudaDriverGetVersion, (int *version), (version), *version = machine.driver)
PRETEND(cudaGetDeviceCount, (int *count), (count), *count = 2)
PRETEND(cudaGetDevice, (int *device), (device), *device = current_device())
PRETEND(cudaSetDevice, (int device), (device),
        machine.chosen = device, machine.started[device] = true, machine.current = primary_of(device))
PRETEND(cudaInitDevice, (int device, unsigned a, unsigned b), (device, a, b), machine.started[device] = true)
PRETEND(cudaStreamSynchronize, (cudaStream_t stream), (stream), machine.worked_on = current_device())
PRETEND(cudaDeviceGetAttribute, (int *value, enum cudaDeviceAttr which, int device), (value, which, device),
        *value = 1)
PRETEND(cudaGetDeviceProperties, (struct cudaDeviceProp *card, int device), (card, device),
        *card = (struct cudaDeviceProp){.name = "a card", .major = machine.major})
PRETEND(cudaGetDriverEntryPointByVersion,
        (const char *name, void **function, unsigned version, unsigned long long flags,
         enum cudaDriverEntryPointQueryResult *result),
        (name, function, version, flags, result), *function = in_driver(name))
// clang-format on

/* ---- The tests ---- */

static void pretend(void) {
  unsetenv("CONVSTEP_BACKEND");
  machine.pretends = true;
  machine.major = 9;
}

TestSuite(cuda_device, .init = pretend);

static convstep_backend what_auto_takes(void) {
  convstep_context *context = open_context(CONVSTEP_BACKEND_AUTO, NULL, 0);
  const convstep_backend backend = context ? describe_context(context).backend : 0;
  convstep_context_destroy(context);
  return backend;
}

Test(cuda_device, a_call_leaves_the_threads_device_as_it_found_it) {
  convstep_context *context = NULL;
  must(convstep_context_create(
      &(convstep_context_options){sizeof(convstep_context_options), CONVSTEP_BACKEND_CUDA, .device = 1},
      &context));
  CUcontext callers[] = {NULL, primary_of(0), primary_of(1)};
  for (int i = 0; i < CS_COUNT(callers); i++) {
    machine.current = callers[i];
    machine.worked_on = -1;
    must(convstep_synchronize(context, NULL));
    cr_expect_eq(machine.worked_on, 1);
    cr_expect(machine.current == callers[i] && machine.chosen == 0, "caller %d", i);
  }
  cr_expect(!machine.started[0] && machine.retained == 0);
  convstep_context_destroy(context);
}

Test(cuda_device, auto_takes_the_cpu_without_a_driver_but_not_beside_a_bad_one) {
  machine.trouble = cudaErrorInsufficientDriver;
  cr_expect_eq(what_auto_takes(), CONVSTEP_BACKEND_CPU);
  machine.driver = 11040;
  cr_expect_eq(what_auto_takes(), 0);
  cr_expect(strstr(convstep_last_error(), "driver is for CUDA 11.4"), "%s", convstep_last_error());
  machine.trouble = cudaErrorSystemDriverMismatch;
  cr_expect_eq(what_auto_takes(), 0);
  setenv("CONVSTEP_BACKEND", "cpu", 1);
  cr_expect_eq(what_auto_takes(), CONVSTEP_BACKEND_CPU);
}

Test(cuda_device, auto_says_once_that_a_card_is_too_old, .init = cr_redirect_stderr) {
  machine.major = 7;
  cr_expect(what_auto_takes() == CONVSTEP_BACKEND_CPU && what_auto_takes() == CONVSTEP_BACKEND_CPU);
  (void)fflush(stderr);
  cr_expect_stderr_eq_str(
      "convstep: using the CPU: backend cuda needs compute capability 8.0, but a card has 7.0\n");
}
