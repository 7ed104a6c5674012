// How both direct kernels finish an fp32 y: straight from the accumulators, with no stop in shared memory.
//
// In the result of mma.sync and of wgmma alike, a lane holds two neighbouring channels out of every eight,
// and eight lanes hold neighbouring columns. Four bytes each, that is whole 32-byte sectors in either layout.
#pragma once

#include "halo_tile.cuh"

namespace convstep {

// A warp's outputs: `Channels` channels of Rows x Columns pixels from `first` on.
template <int Channels, int Rows, int Columns> class Fp32Output {
public:
  CS_DEVICE Fp32Output(const cs_conv3d &p, const Origin &first) : p(p), first(first) {}

  // Brings a channels-last residual to L2. Each lane takes every fourth cache line of its pixels.
  CS_DEVICE void prefetch_residual() const {
    constexpr int kLineChannels = 128 / sizeof(float);
    each_pixel<const float>(p.residual, [&](int, int, const float *pair, int channels) {
      for (int line = lane % 4; line * kLineChannels < min(channels, Channels); line += 4)
        prefetch_to_l2(pair + line * kLineChannels);
    });
  }

  // sum(row, block, group, e) is a reference to the lane's accumulator for column 8 block + lane / 4 and
  // channel 8 group + 2 (lane % 4) + e. `scales` is that of cs_filters.
  template <class Sum>
  CS_DEVICE void write(Sum sum, const float *scales, bool is_residual_channels_last,
                       bool is_y_channels_last) const {
    scale_and_add_bias(sum, scales);
    if (p.residual.data && is_residual_channels_last)
      add_residual<true>(sum);
    else if (p.residual.data)
      add_residual<false>(sum);
    if (is_y_channels_last)
      store<true>(sum);
    else
      store<false>(sum);
    __syncwarp();
  }

private:
  static constexpr int kGroups = Channels / 8, kBlocks = Columns / 8;

  const cs_conv3d &p;
  const Origin first;
  const int lane = fresh_lane_index();

  // Calls f(row, block, pair, channels) with the address of the lane's first channel, and with how many there
  // are from that one on: none, for a pixel outside y.
  template <class T, class F> CS_DEVICE void each_pixel(const cs_volume &tensor, F f) const {
    const int channel = first.channel + lane % 4 * 2, column = first.column + lane / 4;
    const int channels = first.batch < p.size.batch ? static_cast<int>(p.out_channels) - channel : 0;
    const int rows = static_cast<int>(p.size.row) - first.row,
              columns = static_cast<int>(p.size.column) - column;
    T *line = static_cast<T *>(tensor.data) +
              cs_offset(&tensor, first.batch, channel, first.frame, first.row, column);
    CS_UNROLL
    for (int row = 0; row < Rows; row++, advance(line, tensor.row)) {
      T *pair = line;
      CS_UNROLL
      for (int block = 0; block < kBlocks; block++, advance(pair, 8 * tensor.column))
        f(row, block, pair, row < rows && 8 * block < columns ? channels : 0);
    }
  }

  // Each lane loads one channel in 32, and shuffles hand it to the lanes that hold that channel.
  template <class Sum> CS_DEVICE void scale_and_add_bias(Sum sum, const float *scales) const {
    constexpr int kLoads = (Channels + kWarp - 1) / kWarp;
    float factors[kLoads], biases[kLoads];
    CS_UNROLL
    for (int i = 0; i < kLoads; i++) {
      const int channel = min(first.channel + i * kWarp + lane, static_cast<int>(p.out_channels) - 1);
      factors[i] = scales ? scales[channel] : 1;
      biases[i] = p.bias ? static_cast<const float *>(p.bias)[channel * p.bias_stride] : 0;
    }
    CS_UNROLL
    for (int i = 0; i < 2 * kGroups; i++) {
      const int group = i / 2, e = i % 2, holder = group % 4 * 8 + lane % 4 * 2 + e;
      const float factor = __shfl_sync(kAllLanes, factors[group / 4], holder),
                  bias = __shfl_sync(kAllLanes, biases[group / 4], holder);
      CS_UNROLL
      for (int pixel = 0; pixel < Rows * kBlocks; pixel++) {
        float &value = sum(pixel / kBlocks, pixel % kBlocks, group, e);
        value = fmaf(value, factor, bias);
      }
    }
  }

  // A channels-last tensor is aligned and has whole pairs, so a pair is one access.
  template <bool ChannelsLast, class Sum> CS_DEVICE void add_residual(Sum sum) const {
    const int64_t stride = ChannelsLast ? 1 : p.residual.channel;
    each_pixel<const float>(p.residual, [&](int row, int block, const float *pair, int channels) {
      float2 values[kGroups]; // all of a pixel's loads are in flight at once
      CS_UNROLL
      for (int group = 0; group < kGroups; group++) {
        if constexpr (ChannelsLast) {
          values[group] = load_two_if(8 * group < channels, pair + 8 * group);
        } else {
          values[group] = {load_if(8 * group < channels, pair),
                           load_if(8 * group + 1 < channels, pair + stride)};
          advance(pair, 8 * stride);
        }
      }
      CS_UNROLL
      for (int group = 0; group < kGroups; group++) {
        sum(row, block, group, 0) += values[group].x;
        sum(row, block, group, 1) += values[group].y;
      }
    });
  }

  template <bool ChannelsLast, class Sum> CS_DEVICE void store(Sum sum) const {
    const int64_t stride = ChannelsLast ? 1 : p.y.channel;
    each_pixel<float>(p.y, [&](int row, int block, float *pair, int channels) {
      CS_UNROLL
      for (int group = 0; group < kGroups; group++) {
        const float even = sum(row, block, group, 0), odd = sum(row, block, group, 1);
        if constexpr (ChannelsLast) {
          store_two_if(8 * group < channels, pair + 8 * group, even, odd);
        } else {
          store_if(8 * group < channels, pair, even);
          store_if(8 * group + 1 < channels, pair + stride, odd);
          advance(pair, 8 * stride);
        }
      }
    });
  }

  // Predicated, since the compiler would branch around each access.
  static CS_DEVICE float load_if(bool exists, const float *from) {
    float value = 0;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.f32 %0, [%1]; }"
                 : "+f"(value)
                 : "l"(from), "r"(int{exists})
                 : "memory");
    return value;
  }

  static CS_DEVICE float2 load_two_if(bool exists, const float *from) {
    float2 two = {};
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.f32 {%0,%1}, [%2]; }"
                 : "+f"(two.x), "+f"(two.y)
                 : "l"(from), "r"(int{exists})
                 : "memory");
    return two;
  }

  static CS_DEVICE void store_if(bool exists, float *to, float value) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.f32 [%0], %1; }" ::"l"(to), "f"(value),
                 "r"(int{exists})
                 : "memory");
  }

  static CS_DEVICE void store_two_if(bool exists, float *to, float even, float odd) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.f32 [%0], {%1,%2}; }" ::"l"(to),
                 "f"(even), "f"(odd), "r"(int{exists})
                 : "memory");
  }
};

} // namespace convstep
