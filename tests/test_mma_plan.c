/* The portable conv3d kernel's planner, on cards that are only described. */
#include "../backends/cuda/mma/plan.h"
#include "cards.h"
#include "kernels.h"

static convstep_tensor clip(const conv3d_case *c, int64_t channels, int64_t frames) {
  convstep_tensor view = nowhere(5, (int64_t[]){c->batch, channels, frames, c->height, c->width});
  for (int i = 1; i < 5 && c->x == CHANNELS_LAST; i++)
    view.strides[i] = i == 1 ? 1 : view.strides[i] * channels;
  view.dtype = c->dtype ? c->dtype : CONVSTEP_BF16;
  return view;
}

static convstep_conv3d_args args_for(conv3d_case c) {
  convstep_conv3d_args args = {sizeof args, .x = clip(&c, c.in_channels, c.frames),
                               .cache = clip(&c, c.in_channels, 2),
                               .weight = nowhere(5, (int64_t[]){c.out_channels, c.in_channels, 3, 3, 3}),
                               .y = clip(&c, c.out_channels, c.frames)};
  args.weight.dtype = args.x.dtype;
  return args;
}

static cs_mma_plan plan_on(card which, convstep_conv3d_args args) {
  plan_recorder recorder;
  convstep_plan plan = {.struct_size = sizeof plan};
  must(convstep_conv3d_plan(start_recording(&recorder, which, &cs_cuda_conv3d_mma), &args, &plan));
  cs_mma_plan own;
  CS_LOAD_PLAN(&recorder.plan, own);
  return own;
}

Test(mma_plan, the_rates_give_each_cards_published_peak) {
  const double teraflops[] = {
      [H100] = 989, [A100] = 312, [RTX_4090] = 165.2, [RTX_5090] = 209.5, [B200] = 2250};
  for (card which = 0; which < CARD_COUNT; which++) {
    const cs_device d = describe_card(which);
    const double ratio = d.tensor_flop * d.cycles_per_second * d.processors / 1e12 / teraflops[which];
    /* The peaks of the H100 and the B200 are for less than their highest clock. */
    cr_expect(ratio > 0.995 && ratio < (which == H100 || which == B200 ? 1.09 : 1.005), "card %d", which);
    cr_expect_leq(d.mma_sync_flop, d.tensor_flop);
    cr_expect_leq(CS_MMA_SHARED_BYTES, d.shared_bytes);
  }
}

Test(mma_plan, tiles_cover_the_output_on_every_card) {
  for (uint64_t i = 0, random = 0; i < 2000; i++) {
    conv3d_case c = {.dtype = i % 3 ? CONVSTEP_BF16 : CONVSTEP_F32, .x = i % 2 ? DENSE : CHANNELS_LAST};
    int64_t *const sizes[] = {&c.batch, &c.in_channels, &c.out_channels, &c.frames, &c.height, &c.width};
    const int64_t high[] = {2, 300, 1100, 5, 300, 300};
    for (int k = 0; k < CS_COUNT(sizes); k++)
      *sizes[k] = draw(&random, 1, high[k]);
    const card which = (card)(i % CARD_COUNT);
    const cs_mma_plan p = plan_on(which, args_for(c));
    const cs_mma_cut cuts[] = {p.wide, p.narrow};
    const int tiles[] = {p.wide_tiles, p.tiles - p.wide_tiles};
    int64_t places = 0;
    for (int k = 0; k < CS_COUNT(cuts); k++) {
      cr_assert_leq(cuts[k].slices, c.dtype == CONVSTEP_F32 ? CS_MMA_MAX_FP32_SLICES : CS_MMA_MAX_SLICES);
      cr_assert_eq(cuts[k].tiles.value, cs_ceil_div(c.out_channels, (int64_t)cuts[k].slices * CS_MMA_SLICE));
      cr_assert_eq(tiles[k] % cuts[k].tiles.value, 0);
      places += tiles[k] / cuts[k].tiles.value;
    }
    const int64_t panes = cs_ceil_div(c.height, CS_MMA_PANE_ROWS) * cs_ceil_div(c.width, CS_MMA_PANE_COLUMNS);
    cr_assert_eq(places, c.batch * c.frames * cs_ceil_div(panes, CS_MMA_PANES), "case %d", (int)i);
    cr_assert_eq(p.blocks, cs_min(p.tiles, describe_card(which).processors));
  }
}

/* The share of the time in which the tensor cores multiply for outputs that exist. */
static double occupancy(card which, conv3d_case c) {
  const cs_mma_plan p = plan_on(which, args_for(c));
  int busiest = 0;
  for (int first = 0; first < p.blocks; first++) {
    int slices = 0;
    for (int tile = first; tile < p.tiles; tile += p.blocks)
      slices += tile < p.wide_tiles ? p.wide.slices : p.narrow.slices;
    busiest = (int)cs_max(busiest, slices);
  }
  const int slice_outputs = CS_MMA_PANES * CS_MMA_PANE_ROWS * CS_MMA_PANE_COLUMNS * CS_MMA_SLICE;
  return (double)(c.batch * c.out_channels * c.frames * c.height * c.width) / slice_outputs / busiest /
         describe_card(which).processors;
}

Test(mma_plan, the_last_round_has_work_for_most_sms_of_every_card) {
  const conv3d_case large[] = {{1, 128, 128, 3, 256, 288},
                               {1, 128, 128, 2, 320, 384},
                               {1, 128, 224, 1, 352, 480},
                               {2, 96, 96, 3, 224, 256},
                               {1, 192, 192, 4, 240, 416, .x = CHANNELS_LAST}};
  const conv3d_case small = {1, 384, 384, 1, 64, 112, .x = CHANNELS_LAST};
  for (card which = 0; which < CARD_COUNT; which++) {
    for (int i = 0; i < CS_COUNT(large); i++)
      cr_expect_gt(occupancy(which, large[i]), 0.93, "card %d, case %d", which, i);
    cr_expect_gt(occupancy(which, small), 0.75, "card %d", which);
  }
}

/* A narrower tile loads the same pixels for fewer multiplies. */
Test(mma_plan, slower_tensor_cores_take_narrower_tiles) {
  const convstep_conv3d_args args = args_for((conv3d_case){1, 128, 128, 1, 40, 41});
  cr_expect_lt(plan_on(RTX_4090, args).narrow.slices, plan_on(H100, args).narrow.slices);
}

Test(mma_plan, the_layout_and_the_strides_choose_the_loader) {
  convstep_conv3d_args planar = args_for((conv3d_case){1, 8, 8, 2, 8, 8}),
                       last = args_for((conv3d_case){1, 8, 8, 2, 8, 8, .x = CHANNELS_LAST});
  cr_expect_eq(plan_on(A100, planar).source_layout, CS_PLANAR);
  cr_expect_eq(plan_on(A100, last).source_layout, CS_CHANNELS_LAST);
  cr_expect_eq(plan_on(A100, args_for((conv3d_case){1, 8, 8, 2, 8, 9})).source_layout, CS_STRIDED);
  /* Only the strided loader counts in 64 bits. */
  planar.cache.strides[1] = INT64_C(1) << 31;
  last.x.strides[3] = INT64_C(1) << 29;
  cr_expect_eq(plan_on(A100, planar).source_layout, CS_STRIDED);
  cr_expect_eq(plan_on(A100, last).source_layout, CS_STRIDED);
}

/* With a GPU. On so few SMs, small steps have several rounds of wide tiles and then narrow ones. */
Test(mma_plan, a_card_with_three_sms_and_99_kib_computes_the_same, .init = skip_without_cuda) {
  const kernel usual = {"mma", CONVSTEP_BACKEND_CUDA, false, open_context(CONVSTEP_BACKEND_CUDA, "mma", 0)},
               small = {"mma", CONVSTEP_BACKEND_CUDA, false, open_context(CONVSTEP_BACKEND_CUDA, "mma", 0)};
  cs_device *device = small.context->state;
  device->processors = 3;
  device->shared_bytes = describe_card(RTX_4090).shared_bytes;
  for (layout how = DENSE; how <= CROPPED; how++) {
    trial t = conv3d_trial(&(conv3d_case){1, 48, how % 2 ? 120 : 216, 2, 17, 40,
                                          .missing_frames = (int)how % 3, .with_residual = true, .x = how,
                                          .cache = how, .residual = how, .y = how, .cache_out = how});
    sample want = expect_all(&t), expected, got;
    cr_assert(sample_on(&usual, &t, &want, &expected, "all SMs") &&
              sample_on(&small, &t, &want, &got, "three SMs"));
    expect_right(&got, &want, "three SMs", small.name);
    cr_expect(same_bits(&got, &expected), "layout %d", how);
    sample_free(&got);
    sample_free(&expected);
    sample_free(&want);
    trial_free(&t);
  }
  convstep_context_destroy(small.context);
  convstep_context_destroy(usual.context);
}
