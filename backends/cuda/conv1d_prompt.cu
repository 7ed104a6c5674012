// conv1d over prompts, parallel over time. A block takes a part of one row's tokens, and a slab of channels.
//
// There is a kernel for each direction in which x may be contiguous. In both, a thread walks forward with the
// last W - 1 values in registers, and loads its next tokens before it computes the present ones. The taps are
// added in the order that decoding has, so a token gets the same bits.
//
// Either output may be its input. So one thread alone meets a channel's state: the one with the row's first
// token, which fetches the last ones too. And if y is x, a block has the whole row, and stores nothing until
// its threads have read all that they need of each other's tokens.
#include <climits>

#include "conv1d.cuh"
#include "launch.cuh"

namespace convstep {
namespace {

constexpr int kBatch = CS_PROMPT_BATCH;

// ---- Rows ----

// Calls f(index, row, begin, end) for the block's part, whose tokens are counted from the row's first.
//
// Packed rows have no known number of parts. Row r's are numbered from r + first_token / part length on,
// which needs no sum over the rows before it, and each warp looks through all rows for the owner of its
// number. Offsets that are out of order can give a number several owners, which then take turns.
template <class F> CS_DEVICE void each_part(const cs_prompt_params &k, F f) {
  const cs_conv1d &p = k.conv;
  const unsigned number = blockIdx.x / k.slabs;
  const auto begin_in = [&](int index, cs_tokens tokens) {
    const int64_t part =
        k.searches ? int64_t{number} - index - (tokens.first >> k.part_shift) : number % k.parts_per_row;
    return part >= 0 && part << k.part_shift < tokens.count ? static_cast<int>(part << k.part_shift) : -1;
  };
  int first = static_cast<int>(number / k.parts_per_row), last = first;
  if (k.searches) {
    first = INT_MAX, last = -1;
#pragma unroll 1
    for (int index = lane_index(); index < p.rows; index += kWarp)
      if (begin_in(index, cs_row_tokens(&p, index)) >= 0)
        first = min(first, index), last = index;
    first = __reduce_min_sync(kAllLanes, first);
    last = __reduce_max_sync(kAllLanes, last);
  }
#pragma unroll 1
  for (int index = first; index <= last; index++) {
    const cs_row row = cs_resolve_row(&p, index);
    const int begin = begin_in(index, {row.first_token, row.tokens});
    if (begin >= 0)
      f(index, row, begin, begin + min(row.tokens - begin, 1 << k.part_shift));
  }
}

// ---- The state ----

// Between equal types these are the token's own bits.
template <class Stored, class Type> CS_DEVICE typename Stored::Bits as_stored(typename Type::Bits bits) {
  if constexpr (std::is_same_v<Stored, Type>)
    return bits;
  else
    return Stored::round(Type::widen(bits));
}

// Column by column: the ones that stay, and then the row's last tokens.
template <class Stored, class Type, int Width>
CS_DEVICE void write_state(const cs_conv1d &p, int index, const cs_row &row, int channel, bool has_history) {
  using Bits = typename Stored::Bits;
  const int first = cs_first_stored_token(&p, &row), columns = row.kept + row.tokens - first;
  int column = (row.token_column + first - row.kept) % p.columns;
#pragma unroll 1
  for (int i = 0; i < columns; i++, column = cs_next_column(&p, column)) {
    const Bits *kept = address_of<Bits>(p.state, row.read_slot, channel, row.kept_from + i);
    const auto *token =
        address_of<typename Type::Bits>(p.x, index, channel, row.first_token + first + i - row.kept);
    Bits bits[Width] = {};
    CS_UNROLL
    for (int c = 0; c < Width && i >= row.kept; c++)
      bits[c] = as_stored<Stored, Type>(token[c]);
    CS_UNROLL
    for (int c = 0; c < Width && i < row.kept && has_history; c++)
      bits[c] = kept[c * p.state.channel];
    CS_UNROLL
    for (int c = 0; c < Width; c++)
      address_of<Bits>(p.state_out, row.write_slot, channel, column)[c * p.state_out.channel] = bits[c];
  }
}

// ---- The filter ----

CS_DEVICE unsigned whole_reach(int taps) { return (1U << taps) - 1; }

// The filter of nearly all models, which gets a loop with nothing left to decide.
template <int Taps> CS_DEVICE bool is_plain(const cs_conv1d &p) {
  return Taps == CS_DECODE_TAPS && p.taps == Taps && p.silu;
}

// A thread's filters, and the values before its next token. A filter of fewer than `Taps` taps fills the last
// places, and the others count for nothing. A Width above 1 needs tokens that lie in aligned runs.
template <class Type, int Width, int Taps, bool MayRound = false> struct Window {
  using Bits = typename Type::Bits;
  static constexpr int kLag = Taps - 1;
  float taps[Taps][Width] = {}, bias[Width] = {}, values[kLag][Width] = {};

  // Stands before token `begin` of the row. At the row's start this also writes its new state.
  CS_DEVICE void open(const cs_conv1d &p, int index, const cs_row &row, int channel, int begin) {
    const int unused = Taps - p.taps;
    Run<Bits, Width> earlier[kLag] = {};
    const Bits *x = address_of<Bits>(p.x, index, channel, row.first_token + begin);
    CS_UNROLL
    for (int i = 0; i < kLag; i++)
      if (begin > 0 && i >= unused)
        earlier[i] = load_run<Width, true>(x - (kLag - i) * p.x.inner, 1);
    load_filter(p, channel);
    CS_UNROLL
    for (int i = 0; i < kLag * Width; i++)
      values[i / Width][i % Width] = token(p, earlier[i / Width][i % Width]);
    if (begin > 0)
      return;

    const bool has_history = cs_has_history(&p, index);
    with_stored_type(p, [&](auto stored) {
      using Stored = decltype(stored);
      int column = row.history;
      CS_UNROLL
      for (int i = 0; i < kLag; i++)
        if (has_history && i >= unused) {
          load<Stored>(values[i], p.state, row.read_slot, channel, column);
          column = cs_next_column(&p, column);
        }
      if (p.writes_state)
        write_state<Stored, Type, Width>(p, index, row, channel, has_history);
    });
  }

  static CS_DEVICE float token(const cs_conv1d &p, Bits bits) {
    return MayRound
               ? with_stored_type(
                     p, [&](auto stored) { return stored.widen(as_stored<decltype(stored), Type>(bits)); })
               : Type::widen(bits);
  }

  // Moves on by a token. Bit `lag` of `reach` says whether the value that many places back counts.
  CS_DEVICE void step(const float *tokens, unsigned reach, float *sums) {
    CS_UNROLL
    for (int c = 0; c < Width; c++) {
      sums[c] = bias[c];
      CS_UNROLL
      for (int i = 0; i < Taps; i++)
        if (reach >> (kLag - i) & 1)
          sums[c] = fmaf(taps[i][c], i < kLag ? values[i][c] : tokens[c], sums[c]);
      CS_UNROLL
      for (int i = 0; i < kLag; i++)
        values[i][c] = i + 1 < kLag ? values[i + 1][c] : tokens[c];
    }
  }

private:
  // Unless tokens MayRound, the state has their type or fp32.
  template <class F> static CS_DEVICE auto with_stored_type(const cs_conv1d &p, F f) {
    if constexpr (MayRound)
      return with_type(p.state.dtype, f);
    else
      return p.state.dtype == Type::kDtype ? f(Type{}) : f(F32{});
  }

  template <class From>
  static CS_DEVICE void load(float (&to)[Width], const cs_channels &t, int64_t outer, int channel,
                             int inner) {
    CS_UNROLL
    for (int c = 0; c < Width; c++)
      to[c] = From::widen(address_of<typename From::Bits>(t, outer, channel, inner)[c * t.channel]);
  }

  CS_DEVICE void load_filter(const cs_conv1d &p, int channel) {
    using Weights = Run<Bits, Width * Taps>;
    const Bits *weights = address_of<Bits>(p.weight, 0, channel, 0);
    if (Taps == CS_DECODE_TAPS && p.weight.dtype == Type::kDtype && p.taps == Taps &&
        p.weight.channel == Taps && p.weight.inner == 1 && cs_is_aligned(weights, alignof(Weights))) {
      const Weights run = load_run<Width * Taps, true>(weights, 1);
      CS_UNROLL
      for (int i = 0; i < Width * Taps; i++)
        taps[i % Taps][i / Taps] = Type::widen(run[i]);
    } else {
      with_type(p.weight.dtype, [&](auto type) {
        CS_UNROLL
        for (int i = 0; i < Taps; i++)
          load<decltype(type)>(taps[i], p.weight, 0, channel, max(i - (Taps - p.taps), 0));
      });
    }
    if (p.bias.data)
      with_type(p.bias.dtype, [&](auto type) { load<decltype(type)>(bias, p.bias, 0, channel, 0); });
  }
};

template <class Type, int Count>
CS_DEVICE Run<typename Type::Bits, Count> finish(float (&values)[Count], bool activates) {
  using Result = Run<typename Type::Bits, Count>;
  if (activates) {
    CS_UNROLL
    for (int i = 0; i < Count; i++)
      values[i] = silu(values[i]);
  }
  if constexpr (Result::kPerWord == 2) {
    Result run;
    CS_UNROLL
    for (int i = 0; i < Count; i += 2)
      run.words[i / 2] = Type::round_two(values[i], values[i + 1]);
    return run;
  } else {
    return Result::of([&](int i) { return Type::round(values[i]); });
  }
}

// ---- Token-major input, and any other strides ----

// Whether the tokens from `begin` to `end` belong to one sequence, and so do those that their filters reach.
template <class Id> CS_DEVICE bool is_one_sequence(const cs_conv1d &p, int index, int begin, int end) {
  const int first = max(begin - (p.taps - 1), 0);
  const Id *id =
      static_cast<const Id *>(p.sequence_ids.data) + index * p.sequence_ids.stride + first * p.id_stride;
  const Id own = *id;
  bool alike = own >= 0;
#pragma unroll 8
  for (int t = first; t < end; t++, id += p.id_stride)
    alike &= *id == own;
  return alike;
}

// As Window::step() takes it. Zero for a token whose sequence id is negative.
CS_DEVICE unsigned reach_by_id(const cs_conv1d &p, int index, int token) {
  const int64_t id = cs_sequence_id(&p, index, token);
  unsigned reach = 0;
#pragma unroll 1
  for (int lag = 0; lag < p.taps && id >= 0; lag++)
    reach |= (cs_sequence_id(&p, index, max(token - lag, 0)) == id) << lag;
  return reach;
}

// Neighbouring lanes take neighbouring channels. The block's other threads share out the part in segments.
// The usual form gets no more registers than let five small blocks share an SM.
template <class Type, int Width, int Taps>
__global__ __launch_bounds__(Taps == CS_DECODE_TAPS ? 5 * CS_CONV1D_THREADS : CS_PROMPT_MOST_THREADS,
                             1) void along_channels(const __grid_constant__ cs_prompt_params k) {
  using Bits = typename Type::Bits;
  using Token = Run<Bits, Width>;
  const cs_conv1d &p = k.conv;
  const int lane = threadIdx.x & ((1 << k.lane_shift) - 1), segments = blockDim.x >> k.lane_shift;
  const int channel = ((blockIdx.x % k.slabs << k.lane_shift) + lane) * Width;
  wait_for_earlier_kernels();
  each_part(k, [&](int index, const cs_row &row, int part_begin, int part_end) {
    const int length = ((part_end - part_begin - 1) / (segments * kBatch) + 1) * kBatch;
    const int begin = part_begin + (threadIdx.x >> k.lane_shift) * length;
    const int count = channel < p.channels ? min(length, part_end - begin) : 0;
    const Bits *x = address_of<Bits>(p.x, index, channel, row.first_token + begin);
    Bits *y = address_of<Bits>(p.y, index, channel, row.first_token + begin);
    if (row.padding) {
#pragma unroll 1
      for (int t = 0; p.zero_padding && t < count; t++, y += p.y.inner)
        store_run<true>(y, 1, Token{});
      return;
    }

    Token next[kBatch] = {};
    const auto load_batch = [&](int left) {
      CS_UNROLL
      for (int i = 0; i < kBatch; i++, x += p.x.inner)
        if (i < left)
          next[i] = load_run<Width, true>(x, 1);
    };
    load_batch(count);
    Window<Type, Width, Taps, Width == 1> window;
    if (count > 0)
      window.open(p, index, row, channel, begin);
    const bool has_seams =
        p.sequence_ids.data && count > 0 &&
        !(p.sequence_ids.dtype == CONVSTEP_I64 ? is_one_sequence<int64_t>(p, index, begin, begin + count)
                                               : is_one_sequence<int32_t>(p, index, begin, begin + count));
    if (segments > 1)
      __syncthreads();

    const auto respond = [&](const Token &token, unsigned reach, bool activates) {
      float values[Width], sums[Width];
      CS_UNROLL
      for (int c = 0; c < Width; c++)
        values[c] = window.token(p, token[c]);
      window.step(values, reach, sums);
      store_run<true>(y, 1, reach ? finish<Type>(sums, activates) : Token{});
      y += p.y.inner;
    };
#pragma unroll 1
    for (int left = count; left > 0; left -= kBatch) {
      Token batch[kBatch];
      CS_UNROLL
      for (int i = 0; i < kBatch; i++)
        batch[i] = next[i];
      load_batch(left - kBatch);
      if (is_plain<Taps>(p) && left >= kBatch && !has_seams) {
        CS_UNROLL
        for (int i = 0; i < kBatch; i++)
          respond(batch[i], whole_reach(Taps), true);
        continue;
      }
#pragma unroll 1
      for (int i = 0; i < min(left, kBatch); i++) {
        respond(batch[0], has_seams ? reach_by_id(p, index, begin + count - left + i) : whole_reach(p.taps),
                p.silu);
        CS_UNROLL
        for (int j = 1; j < kBatch; j++) // registers cannot be indexed at run time
          batch[j - 1] = batch[j];
      }
    }
  });
}

// ---- Time-contiguous input ----

// A group of lanes takes a channel, and each lane a vector of it at a time. The values before a vector come
// from the lane before, so no thread reads a token that another writes. The group's first lane has the window
// between turns. It begins by walking to the first aligned address, token by token.
template <class Type, int Taps>
__global__ __launch_bounds__(CS_CONV1D_THREADS, Taps == CS_DECODE_TAPS ? 8 : 5) void along_time(
    const __grid_constant__ cs_prompt_params k) {
  using Bits = typename Type::Bits;
  using Vector = Run<Bits, kBatch>;
  constexpr int kLag = Taps - 1, kInFlight = 32 / sizeof(Vector), kPerAccess = alignof(Vector) / sizeof(Bits);
  const cs_conv1d &p = k.conv;
  const int lanes = 1 << k.lane_shift, lane = threadIdx.x & (lanes - 1), turn = lanes * kBatch;
  const int channel = (blockIdx.x % k.slabs) * (blockDim.x >> k.lane_shift) + (threadIdx.x >> k.lane_shift);
  wait_for_earlier_kernels();
  each_part(k, [&](int index, const cs_row &row, int begin, int end) {
    const int count = channel < p.channels ? end - begin : 0;
    const Bits *x = address_of<Bits>(p.x, index, channel, row.first_token + begin);
    Bits *y = address_of<Bits>(p.y, index, channel, row.first_token + begin);
    if (row.padding) {
#pragma unroll 1
      for (int t = lane; p.zero_padding && t < count; t += lanes)
        y[t] = 0;
      return;
    }

    const int unaligned =
        min(count, static_cast<int>(-(reinterpret_cast<uintptr_t>(x) / sizeof(Bits)) % kPerAccess));
    Vector next[kInFlight] = {};
    const auto load_vectors = [&](int t) {
      CS_UNROLL
      for (int v = 0; v < kInFlight; v++, t += turn)
        if (t + kBatch <= count)
          next[v] = load_run<kBatch, true>(x + t, 1);
        else if (t < count)
          next[v] = Vector::of([&](int i) { return t + i < count ? x[t + i] : Bits{}; });
    };
    int t = unaligned + lane * kBatch;
    load_vectors(t);
    Window<Type, 1, Taps> window;
    if (count > 0 && lane == 0) {
      window.open(p, index, row, channel, begin);
#pragma unroll 1
      for (int i = 0; i < unaligned; i++) {
        float token = Type::widen(x[i]), sum[1];
        window.step(&token, whole_reach(p.taps), sum);
        y[i] = finish<Type>(sum, p.silu)[0];
      }
    }
    __syncwarp();
    float carried[kLag];
    window.bias[0] = __shfl_sync(kAllLanes, window.bias[0], 0, lanes);
    CS_UNROLL
    for (int i = 0; i < Taps; i++)
      window.taps[i][0] = __shfl_sync(kAllLanes, window.taps[i][0], 0, lanes);
    CS_UNROLL
    for (int i = 0; i < kLag; i++)
      carried[i] = window.values[i][0];

    const auto respond = [&](const Vector &vector, unsigned reach, bool activates) {
      float sums[kBatch];
      CS_UNROLL
      for (int i = 0; i < kBatch; i++) {
        const float token = Type::widen(vector[i]);
        window.step(&token, reach, &sums[i]);
      }
      return finish<Type>(sums, activates);
    };
#pragma unroll 1
    while (__any_sync(kAllLanes, t < count)) {
      Vector vectors[kInFlight];
      CS_UNROLL
      for (int v = 0; v < kInFlight; v++)
        vectors[v] = next[v];
      load_vectors(t + kInFlight * turn);
      CS_UNROLL
      for (int v = 0; v < kInFlight; v++, t += turn) {
        CS_UNROLL
        for (int i = 0; i < kLag; i++) {
          const float passed =
              __shfl_sync(kAllLanes, Type::widen(vectors[v][kBatch - kLag + i]), lane + lanes - 1, lanes);
          window.values[i][0] = lane == 0 ? carried[i] : passed;
          carried[i] = passed;
        }
        if (t >= count)
          continue;
        const Vector output = is_plain<Taps>(p) ? respond(vectors[v], whole_reach(Taps), true)
                                                : respond(vectors[v], whole_reach(p.taps), p.silu);
        if (t + kBatch <= count && cs_is_aligned(y + t, alignof(Vector))) {
          store_run<true>(y + t, 1, output);
        } else {
          CS_UNROLL
          for (int i = 0; i < kBatch; i++)
            if (t + i < count)
              y[t + i] = output[i];
        }
      }
    }
  });
}

using Kernel = void (*)(cs_prompt_params);

template <class Type> Kernel kernel_for(const cs_prompt_params &k) {
  if constexpr (Type::kDtype != CONVSTEP_F32)
    if (k.usual)
      return k.along_time ? along_time<Type, CS_DECODE_TAPS> : along_channels<Type, 4, CS_DECODE_TAPS>;
  return k.along_time   ? along_time<Type, CS_MAX_TAPS>
         : k.width == 2 ? along_channels<Type, 2, CS_MAX_TAPS>
                        : along_channels<Type, 1, CS_MAX_TAPS>;
}

} // namespace
} // namespace convstep

cudaError_t cs_launch_conv1d_prompt(const cs_prompt_params *k, cs_queue queue) {
  using namespace convstep;
  const convstep_dtype dtype = k->conv.x.dtype;
  const Kernel kernel = dtype == CONVSTEP_BF16  ? kernel_for<Bf16>(*k)
                        : dtype == CONVSTEP_F16 ? kernel_for<F16>(*k)
                                                : kernel_for<F32>(*k);
  return launch(kernel, *k, {k->blocks, k->threads}, queue);
}
