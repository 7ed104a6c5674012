/* A serving loop: requests come and go, each keeps a slot of a pool, and idle rows are padding. */
#include "example.h"

enum { ROWS = 3, SLOTS = 8, CHANNELS = 64, TAPS = 4, STEPS = 4, IDLE = -1 };

static const int32_t schedule[STEPS][ROWS] = {{5, IDLE, IDLE}, {5, 2, IDLE}, {2, 5, 7}, {IDLE, 7, 2}};

int main(void) {
  convstep_context *context = NULL;
  check(convstep_context_create(NULL, &context));

  convstep_conv1d_args args = {.struct_size = sizeof args,
                               .x = filled(context, 2, (int64_t[]){ROWS, CHANNELS}, 1),
                               .state = filled(context, 3, (int64_t[]){SLOTS, CHANNELS, TAPS - 1}, 0),
                               .weight = filled(context, 2, (int64_t[]){CHANNELS, TAPS}, 1),
                               .y = filled(context, 2, (int64_t[]){ROWS, CHANNELS}, 0),
                               .slots = convstep_dense(NULL, CONVSTEP_I32, 1, (int64_t[]){ROWS}),
                               .activation = CONVSTEP_ACTIVATION_NONE};
  args.state_out = args.state;
  check(convstep_alloc(context, sizeof *schedule, &args.slots.data));

  /* The arguments never change, so on CUDA the step could be captured once and replayed. */
  for (int step = 0; step < STEPS; step++) {
    check(convstep_copy(context, args.slots.data, schedule[step], sizeof *schedule));
    check(convstep_conv1d_step(context, &args));
    printf("step %d, tokens seen by each row:", step);
    for (size_t row = 0; row < ROWS; row++)
      printf(" %g", value_at(context, args.y, row * CHANNELS));
    printf("\n");
  }

  void *const memory[] = {args.x.data, args.state.data, args.weight.data, args.y.data, args.slots.data};
  finish(context, memory, sizeof memory / sizeof *memory);
}
