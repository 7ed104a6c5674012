/* Offsets past 2^31 and 2^32 elements. These take up to 18 GB, so each trial runs where it lies. */
#include <string.h>

#include "kernels.h"

TestSuite(large, .init = skip_unless_full);

/* On every kernel, but for conv3d only on the CPU's best: its driver does the addressing for all of them. */
static void check_in_place(trial t) {
  sample want = expect(&t);
  EACH_KERNEL(k, t.operation) {
    if (!takes_every_step(k))
      continue;
    for (const block *b = t.blocks; b < t.blocks + t.block_count; b++)
      if (b->written)
        memset(b->data, 0xff, b->bytes);
    staged s;
    must(stage(k->context, &t, &s));
    run_staged(&s);
    fetch(&s, false);
    unstage(&s);
    sample got = observe(&t, &want);
    expect_right(&got, &want, "a large case", k->name);
    sample_free(&got);
    if (k->backend == CONVSTEP_BACKEND_CPU && t.operation == CONVSTEP_CONV3D)
      break;
  }
  sample_free(&want);
  trial_free(&t);
}

Test(large, conv3d_input) {
  check_in_place(
      conv3d_trial(&(conv3d_case){1, 64, 1, 1, 8200, 8200, .missing_frames = 2, .no_carry = true}));
}

Test(large, conv3d_output) {
  check_in_place(
      conv3d_trial(&(conv3d_case){1, 1, 64, 1, 8200, 8200, .missing_frames = 2, .y = CHANNELS_LAST}));
}

Test(large, conv3d_strides) {
  check_in_place(conv3d_trial(&(conv3d_case){3, 16, 24, 2, 9, 16, .x = FAR, .cache_out = FAR}));
  check_in_place(conv3d_trial(&(conv3d_case){3, 16, 16, 2, 9, 15, .cache = FAR, .y = FAR}));
  check_in_place(conv3d_trial(&(conv3d_case){3, 64, 96, 2, 9, 16, .math = CONVSTEP_MATH_FAST, .x = FAR,
                                             .residual = FAR, .with_residual = true}));
}

Test(large, conv1d_state) { check_in_place(conv1d_trial(&(conv1d_case){65537, 11008})); }

Test(large, conv1d_far_slots_and_rows) {
  check_in_place(conv1d_trial(&(conv1d_case){5, 64, .slots = true, .state = FAR}));
  check_in_place(conv1d_trial(&(conv1d_case){5, 64, .x = FAR}));
}
