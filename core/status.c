#include <stdarg.h>
#include <stdio.h>

#include "internal.h"

static _Thread_local char message[CS_MESSAGE_BYTES];

convstep_status cs_fail(convstep_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return status;
}

const char *convstep_last_error(void) { return message; }

const char *convstep_version(void) { return CONVSTEP_VERSION; }
