/* Cards that are only described, for the CUDA planners. The H100's properties were read from one. The others'
 * are what their owners have posted from deviceQuery or the driver, but for the B200's clock, which is from
 * its specification. */
#ifndef CARDS_H
#define CARDS_H

#include "../backends/cuda/device.h"

typedef enum card { H100, A100, RTX_4090, RTX_5090, B200, CARD_COUNT } card;

static inline cs_device describe_card(card which) {
  static const struct {
    const char *name;
    int capability, processors, shared_kib, megahertz, memory_megahertz, bus_bits;
  } cards[] = {[H100] = {"NVIDIA H100 80GB HBM3", 90, 132, 227, 1980, 2619, 5120},
               [A100] = {"NVIDIA A100-SXM4-80GB", 80, 108, 163, 1410, 1593, 5120},
               [RTX_4090] = {"NVIDIA GeForce RTX 4090", 89, 128, 99, 2520, 10501, 384},
               [RTX_5090] = {"NVIDIA GeForce RTX 5090", 120, 170, 99, 2407, 14001, 512},
               [B200] = {"NVIDIA B200", 100, 148, 227, 1965, 3996, 7680}};
  cs_device device = {.capability = cards[which].capability,
                      .processors = cards[which].processors,
                      .shared_bytes = cards[which].shared_kib << 10,
                      .cycles_per_second = cards[which].megahertz * 1e6,
                      .bytes_per_second = 2e6 * cards[which].memory_megahertz * cards[which].bus_bits / 8,
                      /* A plan asks only whether the library is there. */
                      .cublaslt = (struct cs_cublaslt *)&cs_cuda_backend};
  cs_look_up_tensor_rates(cards[which].name, &device);
  return device;
}

/* A backend of one kernel on a described card, which keeps that kernel's latest plan. */
typedef struct {
  cs_kernel row; /* first, since record_kernels_plan finds the rest from it */
  const cs_kernel *kernel, *rows[2];
  cs_backend backend;
  cs_device device;
  convstep_context context;
  cs_plan plan;
} plan_recorder;

static inline const char *record_kernels_plan(const convstep_context *context, const cs_kernel *row,
                                              const cs_problem *problem, cs_plan *plan) {
  plan_recorder *r = (plan_recorder *)row;
  const char *reason = r->kernel->plan(context, r->kernel, problem, plan);
  r->plan = *plan;
  return reason;
}

/* Planning with this context goes through core, so the kernel sees the problem that a step would. */
static inline const convstep_context *start_recording(plan_recorder *r, card which, const cs_kernel *kernel) {
  *r = (plan_recorder){
      .row = {.name = kernel->name, .operation = kernel->operation, .plan = record_kernels_plan},
      .kernel = kernel,
      .rows = {&r->row},
      .backend = {.id = CONVSTEP_BACKEND_CUDA, .name = "recorded", .kernels = r->rows},
      .device = describe_card(which),
      .context = {.backend = &r->backend, .forced_variant = -1, .state = &r->device}};
  return &r->context;
}

#endif
