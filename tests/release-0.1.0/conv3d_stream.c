/* Streams a clip through conv3d, a frame at a time. The same source runs on CUDA and on the CPU. */
#include "example.h"

enum { CHANNELS = 32, HEIGHT = 16, WIDTH = 24, FRAMES = 4 };

int main(void) {
  convstep_context *context = NULL;
  check(convstep_context_create(NULL, &context));

  const int64_t frame[] = {1, CHANNELS, 1, HEIGHT, WIDTH}, two_frames[] = {1, CHANNELS, 2, HEIGHT, WIDTH};
  const convstep_tensor caches[] = {filled(context, 5, two_frames, 0), filled(context, 5, two_frames, 0)};
  convstep_conv3d_args args = {
      .struct_size = sizeof args,
      .x = filled(context, 5, frame, 1),
      .weight = filled(context, 5, (int64_t[]){CHANNELS, CHANNELS, 3, 3, 3}, 1.0F / CHANNELS),
      .y = filled(context, 5, frame, 0)};

  for (int t = 0; t < FRAMES; t++) {
    args.cache_out = caches[t % 2];
    convstep_plan plan = {.struct_size = sizeof plan};
    check(convstep_conv3d_plan(context, &args, &plan));
    if (plan.workspace_bytes > args.workspace_bytes) {
      check(convstep_free(context, args.workspace));
      check(convstep_alloc(context, plan.workspace_bytes, &args.workspace));
      args.workspace_bytes = plan.workspace_bytes;
    }
    check(convstep_conv3d_step(context, &args));
    args.cache = args.cache_out; /* the first step had none, and so saw zeros */
    printf("frame %d on %s: an inner pixel is %g\n", t, plan.kernel, value_at(context, args.y, WIDTH + 1));
  }

  void *const memory[] = {args.x.data,    args.weight.data, args.y.data,
                          caches[0].data, caches[1].data,   args.workspace};
  finish(context, memory, sizeof memory / sizeof *memory);
}
