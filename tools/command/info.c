/* convstep info */
#include <stdio.h>

#include "request.h"
#include "staging.h"
#include "table.h"

int run_info(const request *r) {
  static const column columns[] = {{"backend", 9}, {"operation", 15}, {"kernel", 21},
                                   {"status", 11}, {"detail"},        {0}};
  const char *const names[] = {NULL, "cuda", "cpu", "reference"};
  /* Where a bad driver makes auto fail, this is the command that tells why. */
  convstep_context *chosen =
      r->backend || r->kernel ? open_requested(r) : open_context(CONVSTEP_BACKEND_AUTO, NULL, r->threads);
  table t = begin_table(columns, r->json);
  for (convstep_backend backend = CONVSTEP_BACKEND_CUDA; backend <= CONVSTEP_BACKEND_REFERENCE; backend++) {
    convstep_context *context = open_context(backend, NULL, r->threads);
    if (!context) {
      add_row(&t, (cell[]){{names[backend]}, {0}, {0}, {"unavailable"}, {convstep_last_error()}});
      continue;
    }
    const convstep_context_info about = describe_context(context);
    char detail[256];
    (void)snprintf(detail, sizeof detail, backend == CONVSTEP_BACKEND_CPU ? "%s; a team of %d" : "%s",
                   about.hardware, about.threads);
    add_row(&t, (cell[]){{names[backend]},
                         {0},
                         {0},
                         {chosen && backend == describe_context(chosen).backend ? "default" : "available"},
                         {detail}});
    convstep_kernel_info k;
    for (int i = 0; (k = kernel_at(context, i)).name; i++)
      if (r->variants || !k.is_variant)
        add_row(&t, (cell[]){{names[backend]},
                             {operation_name(k.operation)},
                             {k.name},
                             {k.unavailable ? "unavailable" : "available"},
                             {k.unavailable}});
    convstep_context_destroy(context);
  }
  end_table(&t);
  convstep_context_destroy(chosen);
  return 0;
}
