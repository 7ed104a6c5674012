/* Feeds tokens through conv1d, in place. The same source runs on CUDA and on the CPU. */
#include "example.h"

enum { ROWS = 2, CHANNELS = 64, TAPS = 4, TOKENS = 5 };

int main(void) {
  convstep_context *context = NULL;
  check(convstep_context_create(NULL, &context));

  convstep_conv1d_args args = {.struct_size = sizeof args,
                               .x = filled(context, 2, (int64_t[]){ROWS, CHANNELS}, 1),
                               .state = filled(context, 3, (int64_t[]){ROWS, CHANNELS, TAPS - 1}, 0),
                               .weight = filled(context, 2, (int64_t[]){CHANNELS, TAPS}, 0.5F),
                               .y = filled(context, 2, (int64_t[]){ROWS, CHANNELS}, 0)};
  args.state_out = args.state;

  for (int t = 0; t < TOKENS; t++) {
    check(convstep_conv1d_step(context, &args));
    printf("token %d: %.2f\n", t, value_at(context, args.y, 0));
  }

  void *const memory[] = {args.x.data, args.state.data, args.weight.data, args.y.data};
  finish(context, memory, sizeof memory / sizeof *memory);
}
