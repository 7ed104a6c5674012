/* libFuzzer on the command's shape parser: the library must take what it accepts. */
#include <stdlib.h>
#include <string.h>

#include "request.h"
#include "staging.h"

static convstep_tensor dense(int rank, const int64_t *sizes) {
  return convstep_dense(NULL, CONVSTEP_BF16, rank, sizes);
}

static step_args args_for(const shape *s) {
  const int64_t *n = s->sizes;
  if (s->operation == CONVSTEP_NORM_SILU)
    return (step_args){.norm = {sizeof(convstep_norm_silu_args), dense(5, n), dense(1, n + 1), dense(5, n)}};
  if (s->operation == CONVSTEP_CONV1D) {
    const convstep_tensor x = dense(2, n), state = dense(3, (int64_t[]){n[0], n[1], 3});
    return (step_args){.conv1d = {sizeof(convstep_conv1d_args), x, state, dense(2, (int64_t[]){n[1], 4}),
                                  .y = x, .state_out = state}};
  }
  return (step_args){
      .conv3d = {sizeof(convstep_conv3d_args), dense(5, (int64_t[]){n[0], n[1], n[3], n[4], n[5]}),
                 dense(5, (int64_t[]){n[0], n[1], 2, n[4], n[5]}), dense(5, (int64_t[]){n[2], n[1], 3, 3, 3}),
                 .y = dense(5, (int64_t[]){n[0], n[2], n[3], n[4], n[5]})}};
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  static convstep_context *context;
  context = context ? context : open_context(CONVSTEP_BACKEND_CPU, NULL, 0);
  char *text = strndup((const char *)data, size), printed[SHAPE_TEXT];
  shape parsed, again;
  if (text && !parse_shape(text, &parsed)) {
    if (parse_shape(shape_text(&parsed, printed), &again) ||
        memcmp(parsed.sizes, again.sizes, sizeof again.sizes) != 0)
      fail("'%s' does not survive being printed as '%s'", text, printed);
    const step_args args = args_for(&parsed);
    convstep_plan plan;
    must(plan_step(context, parsed.operation, &args, &plan));
  }
  free(text);
  return 0;
}
