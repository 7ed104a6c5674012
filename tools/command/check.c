/* convstep check */
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "request.h"
#include "sample.h"
#include "staging.h"
#include "table.h"

enum { BACKENDS = 2, MAX_RESULTS = 64 };

typedef struct {
  int backend;
  const char *kernel;
  sample got; /* no values if the kernel declined */
} result;

static bool is_wanted(const request *r, const convstep_kernel_info *k, convstep_operation operation) {
  return k->operation == operation &&
         (r->kernel ? strcasecmp(r->kernel, k->name) == 0 : r->variants || !k->is_variant);
}

static sample run_kernel(const request *r, convstep_backend backend, const char *kernel, trial *t,
                         const sample *want) {
  for (const block *b = t->blocks; b < t->blocks + t->block_count; b++)
    if (b->written)
      memset(b->data, 0xff, b->bytes);
  convstep_context *context = open_context(backend, kernel, r->threads);
  const bool ran = context && run_trial(context, t) == CONVSTEP_OK;
  convstep_context_destroy(context);
  return ran ? observe(t, want) : (sample){0};
}

/* Two results that are each within a limit of the reference are within twice that of each other, so the
 * error against the other backend's best kernel is shown and needs no gate. Returns whether all passed. */
static bool report(table *out, const shape *s, convstep_context *const *contexts, const trial *t,
                   const sample *want, const result *results, int count) {
  char text[SHAPE_TEXT];
  bool passed = true;
  for (const result *each = results; each < results + count; each++) {
    const result *other = results;
    while (other < results + count && (other->backend == each->backend || !other->got.values))
      other++;
    const bool ran = each->got.values;
    const cs_verdict v = ran ? compare(&each->got, want) : (cs_verdict){.error = NAN, .worst = NAN};
    const bool good = !ran || v.ok;
    add_row(out, (cell[]){{operation_name(s->operation)},
                          {shape_text(s, text)},
                          {describe_context(contexts[each->backend]).backend_name},
                          {each->kernel},
                          {.number = v.error},
                          {.number = v.worst},
                          {.number =
                               ran && other < results + count ? compare(&each->got, &other->got).error : NAN},
                          {!ran            ? NULL
                           : v.carry_exact ? "exact"
                                           : "differs"},
                          {!ran          ? NULL
                           : want->whole ? "all"
                                         : "sample"},
                          {!ran   ? "skipped"
                           : good ? "ok"
                                  : "MISS"}});
    passed = passed && good;
  }
  return passed;
}

int run_check(const request *r) {
  static const column columns[] = {{"operation", 9},
                                   {"shape", 22},
                                   {"backend", 7},
                                   {"kernel", 12},
                                   {"error", 8, "%.2e"},
                                   {"worst_ulp", 9, "%.2f"},
                                   {"other_backend", 13, "%.2e"},
                                   {"carry", 7},
                                   {"outputs", 7},
                                   {"verdict"},
                                   {0}};
  convstep_context_destroy(open_requested(r));
  convstep_context *contexts[BACKENDS] = {
      open_context(r->backend ? r->backend : CONVSTEP_BACKEND_CUDA, NULL, r->threads),
      r->backend ? NULL : open_context(CONVSTEP_BACKEND_CPU, NULL, r->threads)};
  table out = begin_table(columns, r->json);
  bool passed = true, ran = false;
  for (const shape *s = r->shapes; s < r->shapes + r->shape_count; s++) {
    char text[SHAPE_TEXT];
    show_progress((int)(s - r->shapes), r->shape_count, shape_text(s, text));
    trial t = trial_for(r, s);
    sample want = expect(&t);
    static result results[MAX_RESULTS];
    int count = 0;
    convstep_kernel_info k;
    for (int b = 0; b < BACKENDS; b++)
      for (int i = 0; contexts[b] && (k = kernel_at(contexts[b], i)).name; i++)
        if (is_wanted(r, &k, s->operation))
          results[count++] =
              (result){b, k.name, run_kernel(r, describe_context(contexts[b]).backend, k.name, &t, &want)};
    passed = report(&out, s, contexts, &t, &want, results, count) && passed;
    while (count-- > 0) {
      ran = ran || results[count].got.values;
      sample_free(&results[count].got);
    }
    sample_free(&want);
    trial_free(&t);
  }
  end_table(&out);
  for (int b = 0; b < BACKENDS; b++)
    convstep_context_destroy(contexts[b]);
  if (!ran)
    fail("no kernel took any of the shapes");
  return !passed;
}
