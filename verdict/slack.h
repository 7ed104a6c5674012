#ifndef CS_SLACK_H
#define CS_SLACK_H

#include "internal.h"

/* Takes the reference's place in a context, so that the slack is reached through the very same arguments. */
extern const cs_backend cs_slack_backend, cs_tf32_slack_backend;

#endif
