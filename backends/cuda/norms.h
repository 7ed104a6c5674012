/* What the plans of the CUDA norms share. A vector is 16 bytes. */
#ifndef CS_CUDA_NORMS_H
#define CS_CUDA_NORMS_H

#include "device.h"

static inline int cs_vector_elements(convstep_dtype dtype) { return 16 / cs_element_bytes(dtype); }

/* Whether each pixel's channels are whole, aligned vectors. */
static inline bool cs_has_channel_vectors(const cs_volume *v, const cs_norm *p) {
  return v->channel == 1 && cs_is_aligned(v->data, 16) &&
         (p->channels | v->batch | v->frame | v->row | v->column) % cs_vector_elements(p->dtype) == 0;
}

#endif
