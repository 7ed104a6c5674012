/* A miss in words. */
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "verdict.h"

__attribute__((format(printf, 2, 3))) static void append(char *text, const char *format, ...) {
  const size_t length = strlen(text);
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(text + length, CS_EXPLANATION_BYTES - length, format, arguments);
  va_end(arguments);
}

static void append_range(char *text, const char *axis, int64_t first, int64_t last, int64_t size) {
  if (first == 0 && last == size - 1)
    append(text, "all %ss", axis);
  else if (first < last)
    append(text, "%ss %" PRId64 " to %" PRId64, axis, first, last);
  else if (first == 0 || first == size - 1)
    append(text, "%s %s", first ? "last" : "first", axis);
  else
    append(text, "%s %" PRId64, axis, first);
}

/* The axes that narrow the search come first, and those of size 1 are left out. */
static void append_box(char *text, const cs_faults *faults, const cs_extent *extent,
                       const char *const *axes) {
  const char *separator = ": ";
  for (int whole = 0; whole < 2; whole++)
    for (int i = 0; i < extent->rank; i++) {
      const int64_t size = extent->shape[i];
      if (size == 1 || (faults->last[i] - faults->first[i] + 1 == size) != whole)
        continue;
      append(text, "%s", separator);
      append_range(text, axes[i], faults->first[i], faults->last[i], size);
      separator = ", ";
    }
}

static void append_element(char *text, const cs_faults *faults, const cs_extent *extent) {
  const int digits = extent->dtype == CONVSTEP_F32 ? 9 : 5;
  for (int i = 0; i < extent->rank; i++)
    append(text, "%s%" PRId64, i ? ", " : "(", faults->index[i]);
  append(text, "): got %.*g, want %.*g", digits, faults->got, digits, faults->want);
}

static void begin_line(char *text, const char *tensor) { append(text, "%s%s: ", *text ? "\n" : "", tensor); }

const char *cs_explain(const cs_verdict *verdict, const cs_expected *want, char text[CS_EXPLANATION_BYTES]) {
  static const char *const clip[] = {"sample", "channel", "frame", "row", "column"},
                           *const tokens[CONVSTEP_MAX_RANK] = {"row", "channel", "token"},
                           *const pool[CONVSTEP_MAX_RANK] = {"slot", "channel", "column"};
  const bool is_conv1d = want->operation == CONVSTEP_CONV1D;
  const cs_faults *y = &verdict->y, *carry = &verdict->carry;
  *text = '\0';
  if (y->count) {
    begin_line(text, "y");
    append(text, "%" PRId64 " of %" PRId64 " values wrong", y->count, y->compared);
    append_box(text, y, &want->y, is_conv1d ? tokens : clip);
    begin_line(text, "y");
    append(text, "the worst is at ");
    append_element(text, y, &want->y);
    if (isfinite(y->want))
      append(text, " within %.2g", verdict->limit);
    else
      append(text, "; the data gives the reference no finite value either");
  } else if (!(verdict->error <= verdict->gate)) {
    begin_line(text, "y");
    append(text, "no value stands out, but together they have an error of %.2e, above the gate of %.2e",
           verdict->error, verdict->gate);
  }
  if (carry->count) {
    begin_line(text, "carry");
    append(text, "%" PRId64 " of %" PRId64 " values differ", carry->count, carry->compared);
    append_box(text, carry, &want->carry, is_conv1d ? pool : clip);
    begin_line(text, "carry");
    append(text, "the first is at ");
    append_element(text, carry, &want->carry);
    if (isnan(carry->got) && isnan(carry->want))
      append(text, " with another payload");
  }
  return text;
}
