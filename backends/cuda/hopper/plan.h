/* The choice of tile, schedule and shared memory for one launch of the Hopper kernel. */
#ifndef CS_HOPPER_PLAN_H
#define CS_HOPPER_PLAN_H

#include "params.h"

typedef struct cs_launch_plan {
  cs_hopper_params params; /* all but the tensor maps and the workspace */
  double cycles;           /* the cost model's estimate; infinite if the tile cannot serve */
  int variant;
  cs_tile tile;
} cs_launch_plan;

/* Fast math makes pairs of frames in one launch, and the frames left in front of them in a direct one. */
typedef struct cs_hopper_plan {
  int launch_count;
  cs_launch_plan launches[2];
} cs_hopper_plan;

const char *cs_hopper_variant_name(int index);

/* Returns a reason to decline, or null. A negative `variant` leaves the choice to the cost model. */
const char *cs_plan_hopper(const cs_device *device, const cs_conv3d *p, int variant, cs_hopper_plan *plan);

#endif
