/* The contexts that say what to expect, and their progress on a terminal. */
#include <stdlib.h>
#include <unistd.h>

#include "../backends/reference/reference.h"
#include "slack.h"
#include "verdict.h"

typedef struct {
  cs_watcher watcher;
  bool (*interrupted)(void);
  const char *label;
} oracle_state;

/* A short step reports only that it is done, and so shows nothing. */
static bool report(const convstep_context *context, double fraction_done) {
  static _Thread_local bool shown;
  const oracle_state *state = context->state;
  const bool goes_on = !state->interrupted || !state->interrupted();
  if (shown)
    (void)fputs("\r\033[K", stderr);
  shown = goes_on && fraction_done < 1 && isatty(STDERR_FILENO);
  if (shown)
    (void)fprintf(stderr, "\r\033[Kconvstep: %s %.0f%%", state->label, 100 * fraction_done);
  return goes_on;
}

convstep_status cs_open_oracle(cs_oracle oracle, int threads, bool (*interrupted)(void),
                               convstep_context **context) {
  const convstep_context_options options = {sizeof options, CONVSTEP_BACKEND_REFERENCE, .threads = threads};
  CS_TRY(convstep_context_create(&options, context));
  oracle_state *state = (*context)->state = malloc(sizeof *state);
  if (!state) {
    convstep_context_destroy(*context);
    return cs_fail(CONVSTEP_ERROR_MEMORY, "no memory for a context");
  }
  *state = (oracle_state){{report}, interrupted, oracle == CS_VALUES ? "reference" : "limits"};
  if (oracle != CS_VALUES)
    (*context)->backend = oracle == CS_SLACK ? &cs_slack_backend : &cs_tf32_slack_backend;
  return CONVSTEP_OK;
}
