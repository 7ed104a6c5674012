#include <stdio.h>
#include <string.h>

#include "kernels.h"

Test(norm_silu, shapes_layouts_and_types) {
  const int64_t channels[] = {1, 3, 8, 96, 192, 384, 1024, 1032};
  for (int i = 0; i < CS_COUNT(channels) * (PAGED + 1); i++) {
    const uint64_t bits = mix((uint64_t)i + 1);
    const layout how = (layout)(i / CS_COUNT(channels));
    char label[32];
    (void)snprintf(label, sizeof label, "case %d", i);
    check_everywhere(
        norm_trial(&(norm_case){
            2, channels[i % CS_COUNT(channels)], 2, 3, 19, bits % 3 ? CONVSTEP_BF16 : CONVSTEP_F16,
            .fp32_gamma = how != CHANNELS_LAST && bits >> 8 & 1, .in_place = bits >> 9 & 1, .x = how,
            .y = how == FRAMES_FIRST ? CHANNELS_LAST : how, .no_activation = (bits >> 10 & 3) == 0}),
        false, label);
  }
}

Test(norm_silu, a_pixel_of_zeros_stays_zero) {
  trial t = norm_trial(&(norm_case){1, 96, 1, 2, 5, .x = CHANNELS_LAST, .y = CHANNELS_LAST});
  memset(t.args.norm.x.data, 0, (size_t)count_elements(&t.args.norm.x) * 2);
  check_everywhere(t, true, "zeros");
}
