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
  check_in_place(conv1d_trial(&(conv1d_case){5, 64, 40, .x = FAR}));
  check_in_place(conv1d_trial(&(conv1d_case){5, 64, 40, .state = FAR}));
}

Test(large, norm_strides) {
  for (int64_t groups = 0; groups <= 4; groups += 4)
    check_in_place(norm_trial(&(norm_case){3, 16, 2, 9, 15, .x = FAR, .y = FAR, .groups = groups}));
}

/* x repeats one frame, so each frame of y must be the norm of that frame alone. */
static void check_repeated_frame(norm_case c, int64_t frames) {
  trial many = norm_trial(&c);
  sample want = expect_all(&many);
  convstep_group_norm_silu_args *a = &many.args.group_norm;
  a->x.shape[2] = frames;
  a->x.strides[2] = 0;
  a->y = trial_tensor(&many, a->x.dtype, 5, a->x.shape, c.y, true);
  const block *y = &many.blocks[many.block_count - 1];
  EACH_KERNEL(k, CONVSTEP_GROUP_NORM_SILU) {
    memset(y->data, POISON, y->bytes);
    must(run_trial(k->context, &many));
    for (int64_t t = 0; t < frames; t += (frames - 1) / 4) {
      trial view = many;
      view.args.group_norm.y = slice(a->y, 2, t, 1);
      sample got = observe(&view, &want);
      expect_right(&got, &want, "a repeated frame", k->name);
      sample_free(&got);
    }
  }
  sample_free(&want);
  trial_free(&many);
}

Test(large, group_norm_slab) {
  check_repeated_frame((norm_case){1, 1, 1, 1023, 1025, .groups = 1}, 4101);
  check_repeated_frame((norm_case){1, 128, 1, 91, 91, .x = CHANNELS_LAST, .y = CHANNELS_LAST, .groups = 32},
                       4101);
}
