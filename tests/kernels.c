#include "kernels.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "element.h"

enum { MAX_KERNELS = 64 };

const kernel *kernels_for(convstep_operation operation) {
  static kernel lists[OPERATION_COUNT][MAX_KERNELS];
  kernel *next = lists[operation];
  const bool listed = next->name;
  for (convstep_backend backend = CONVSTEP_BACKEND_CUDA; !listed && backend <= CONVSTEP_BACKEND_CPU;
       backend++) {
    convstep_context *context = open_context(backend, NULL, 0);
    convstep_kernel_info k;
    for (int i = 0; context && (k = kernel_at(context, i)).name; i++)
      if (k.operation == operation && !k.unavailable)
        *next++ = (kernel){k.name, backend, k.is_variant, open_context(backend, k.name, 0)};
    convstep_context_destroy(context);
  }
  cr_assert_not_null(lists[operation][0].name, "no kernel is available");
  return lists[operation];
}

bool takes_every_step(const kernel *k) { return !k->is_variant && strcmp(k->name, "staged") != 0; }

static void copy_elements(const convstep_tensor *to, const convstep_tensor *from) {
  for (int64_t i = count_elements(to) - 1; i >= 0; i--)
    cs_move(element_at(to, i), to->dtype, 0, element_at(from, i), from->dtype, 0);
}

bool run_on(const kernel *k, const trial *t, trial *result, const char *label) {
  *result = trial_clone(t);
  const convstep_status status = run_trial(k->context, result);
  if (status != CONVSTEP_OK) {
    cr_assert_eq(status, CONVSTEP_ERROR_UNSUPPORTED, "%s on %s: %s", label, k->name, convstep_last_error());
    trial_free(result);
    return false;
  }
  trial allowed = trial_clone(t);
  copy_elements(output_of(t->operation, &allowed.args), output_of(t->operation, &result->args));
  if (carry_of(t->operation, &allowed.args))
    copy_elements(carry_of(t->operation, &allowed.args), carry_of(t->operation, &result->args));
  if (t->operation == CONVSTEP_CONV3D && t->args.fused_norm.struct_size)
    copy_elements(&allowed.args.fused_norm.y, &result->args.fused_norm.y);
  char miss[CS_EXPLANATION_BYTES];
  cr_expect(is_fused_norm_right(result, miss), "%s on %s, %s", label, k->name, miss);
  for (int b = 0; b < t->block_count; b++)
    cr_expect(memcmp(allowed.blocks[b].data, result->blocks[b].data, t->blocks[b].bytes) == 0,
              "%s on %s: an input or a margin of tensor %d changed", label, k->name, b);
  trial_free(&allowed);
  return true;
}

bool sample_on(const kernel *k, const trial *t, const sample *windows, sample *got, const char *label) {
  trial result;
  if (!run_on(k, t, &result, label))
    return false;
  *got = observe(&result, windows);
  trial_free(&result);
  return true;
}

bool same_bits(const sample *a, const sample *b) {
  for (int64_t i = 0; i < a->value_count; i++)
    if (a->values[i] != b->values[i] && !(isnan(a->values[i]) && isnan(b->values[i])))
      return false;
  return memcmp(a->carry, b->carry, a->carry_bytes) == 0;
}

cs_verdict expect_right(const sample *got, const sample *want, const char *label, const char *kernel_name) {
  char text[CS_EXPLANATION_BYTES];
  const cs_verdict v = compare(got, want);
  cr_expect(v.ok, "%s on %s:\n%s", label, kernel_name, explain(&v, want, text));
  return v;
}

static bool is_rounded_once(const sample *got, const sample *want) {
  for (int64_t i = 0; i < want->value_count; i++) {
    float rounded[1];
    cs_store(rounded, want->layout.y.dtype, 0, want->values[i]);
    if (cs_load(rounded, want->layout.y.dtype, 0) != got->values[i])
      return false;
  }
  return true;
}

void check_everywhere(trial t, bool exact, const char *label) {
  const bool fast = t.operation == CONVSTEP_CONV3D && t.args.conv3d.math == CONVSTEP_MATH_FAST;
  sample want = expect_all(&t), first = {0}; /* of the kernel whose variants are being run */
  EACH_KERNEL(k, t.operation) {
    sample got;
    if (!sample_on(k, &t, &want, &got, label))
      continue;
    /* On the test data the table's gate holds as it stands, unless y has too few values to average over. */
    const double gate = cs_gate_of(&got.layout)->error * (want.value_count < 4096 ? 2 : 1);
    const double error = expect_right(&got, &want, label, k->name).error;
    cr_expect(error <= gate, "%s on %s: error %.2e", label, k->name, error);
    cr_expect(!exact || is_rounded_once(&got, &want), "%s on %s: not exact on integers", label, k->name);
    const bool shares_bits =
        k->is_variant || (t.operation == CONVSTEP_CONV1D && k->backend == CONVSTEP_BACKEND_CUDA);
    if (shares_bits && first.values) {
      cr_expect(fast || same_bits(&got, &first), "%s on %s: the choice changes bits", label, k->name);
      sample_free(&got);
    } else {
      sample_free(&first);
      first = got;
    }
  }
  cr_expect(first.values, "%s: every kernel declined", label);
  sample_free(&first);
  sample_free(&want);
  trial_free(&t);
}

convstep_tensor nowhere(int rank, const int64_t *shape) {
  return convstep_dense((void *)4096, CONVSTEP_BF16, rank, shape);
}

void skip_unless_full(void) {
  if (!getenv("CONVSTEP_FULL_TESTS"))
    cr_skip_test("set CONVSTEP_FULL_TESTS=1, as ./dev test --full does");
}

void skip_without_cuda(void) {
  convstep_context *context = open_context(CONVSTEP_BACKEND_CUDA, NULL, 0);
  if (!context)
    cr_skip_test("no CUDA device");
  convstep_context_destroy(context);
}
