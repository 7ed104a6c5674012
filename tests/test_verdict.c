/* The harness's side of a verdict. python/tests plants faults of many more kinds. */
#include <string.h>

#include "element.h"
#include "kernels.h"

static cs_verdict verdict_on(const trial *t, const sample *want) {
  sample got = observe(t, want);
  const cs_verdict v = compare(&got, want);
  sample_free(&got);
  return v;
}

/* A sample always holds the last corner. */
Test(verdict, a_sample_and_the_whole_locate_a_fault_alike) {
  convstep_context *context = open_context(CONVSTEP_BACKEND_CPU, NULL, 0);
  for (convstep_math math = CONVSTEP_MATH_EXACT; math <= CONVSTEP_MATH_FAST; math++) {
    trial t = conv3d_trial(&(conv3d_case){1, 32, 8, 2, 200, 232, .padding = CONVSTEP_FILL_NONE, .math = math,
                                          .y = CHANNELS_LAST});
    const convstep_conv3d_args *a = &t.args.conv3d;
    sample wants[] = {expect(&t), expect_all(&t)};
    cr_assert(!wants[0].whole && wants[1].whole);
    must(run_trial(context, &t));
    cr_expect(verdict_on(&t, &wants[0]).ok && verdict_on(&t, &wants[1]).ok);

    cs_store(element_at(&a->y, count_elements(&a->y) - 2), a->y.dtype, 0, 9);
    *(uint16_t *)element_at(&a->cache_out, count_elements(&a->cache_out) - 1) ^= 1;
    const cs_verdict found[] = {verdict_on(&t, &wants[0]), verdict_on(&t, &wants[1])};
    for (int i = 0; i < 2; i++) {
      char text[CS_EXPLANATION_BYTES];
      (void)explain(&found[i], &wants[i], text);
      cr_expect(!found[i].ok && strstr(text, "last channel, last frame, last row, column 230") &&
                    strstr(text, "(0, 7, 1, 199, 230): got 9,") &&
                    strstr(text, "first is at (0, 31, 1, 201, 233)"),
                "%s", text);
      sample_free(&wants[i]);
    }
    cr_expect(found[0].y.want == found[1].y.want && found[0].limit == found[1].limit);
    trial_free(&t);
  }
  convstep_context_destroy(context);
}

/* `increment` is added to the 13 bits that TF32 drops. */
static void cut_to_tf32(const convstep_tensor *view, uint32_t increment) {
  for (int64_t i = count_elements(view) - 1; i >= 0; i--) {
    uint32_t *bits = element_at(view, i);
    *bits = (*bits + increment) & ~0x1fffU;
  }
}

Test(verdict, only_cuda_may_round_to_tf32_and_none_may_truncate) {
  convstep_context *context = open_context(CONVSTEP_BACKEND_CPU, NULL, 0);
  for (int i = 0; i < 4; i++) {
    const bool rounds = i % 2, on_cuda = i / 2;
    trial t = conv3d_trial(
        &(conv3d_case){1, 32, 24, 2, 12, 16, CONVSTEP_F32, .missing_frames = 2, .no_carry = true});
    sample want = expect_all(&t);
    cut_to_tf32(&t.args.conv3d.x, rounds ? 0x1000 : 0);
    cut_to_tf32(&t.args.conv3d.weight, rounds ? 0x1000 : 0);
    must(run_trial(context, &t));
    t.ran_on_cuda = on_cuda;
    const cs_verdict v = verdict_on(&t, &want);
    cr_expect_eq(v.y.count == 0, rounds && on_cuda, "case %d", i);
    cr_expect_eq(v.error <= v.gate, rounds && on_cuda, "case %d: error %.2e, gate %.2e", i, v.error, v.gate);
    sample_free(&want);
    trial_free(&t);
  }
  convstep_context_destroy(context);
}

Test(verdict, threads_change_no_bit_of_the_reference) {
  trial trials[] = {conv3d_trial(&(conv3d_case){2, 70, 40, 2, 9, 21, .with_residual = true}),
                    conv1d_trial(&(conv1d_case){40, 2100, .slots = true, .in_place = true}),
                    norm_trial(&(norm_case){1, 96, 2, 20, 20}),
                    norm_trial(&(norm_case){1, 16, 2, 20, 20, .groups = 8})};
  for (trial *t = trials; t < trials + CS_COUNT(trials); t++) {
    sample alone = expect_on(t, true, 1), team = expect_all(t);
    cr_expect(same_bits(&alone, &team), "trial %d", (int)(t - trials));
    sample_free(&alone);
    sample_free(&team);
    trial_free(t);
  }
}

Test(verdict, a_workspace_starts_as_poison) {
  convstep_context *context = open_context(CONVSTEP_BACKEND_CPU, NULL, 0);
  trial t = conv3d_trial(&(conv3d_case){1, 32, 32, 1, 8, 8});
  staged s;
  must(stage(context, &t, &s));
  size_t poisoned = 0;
  for (size_t i = 0; i < s.plan.workspace_bytes; i++)
    poisoned += ((uint8_t *)s.workspace)[i] == POISON;
  cr_expect(poisoned > 0 && poisoned == s.plan.workspace_bytes);
  unstage(&s);
  trial_free(&t);
  convstep_context_destroy(context);
}
