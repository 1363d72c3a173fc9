// From float q, k and v to the blocks of attention/layout.cuh. A thread block takes one block of one head.
#pragma once

#include "attention/layout.cuh"
#include "core/quads.cuh"
#include "core/reduce.cuh"
#include "core/rounding.cuh"

namespace ck::attention {

constexpr int kQuantizeThreads = 4 * kBlockRows, kRun = 8;

// Heads run fastest, since their tokens are often neighbours in memory.
struct Place {
  int head, block, live;
  int64_t index;  // among all blocks

  CK_DEVICE Place(const Tokens& x, int heads, int blocks)
      : head(blockIdx.x % heads),
        block(blockIdx.x / heads),
        live(x.live_in(block)),
        index(int64_t{head} * blocks + block) {}

  // Zeros for a dead row, and past the last channel.
  template <class T>
  CK_DEVICE Pack<T, kRun> load(const Tokens& x, int row, int channel) const {
    if (row >= live || channel >= x.channels) return {};
    return Pack<T, kRun>::load(static_cast<const T*>(x.data) + x.offset(head, block * kBlockRows + row) + channel);
  }
};

struct StatisticsParams {
  Tokens x;
  int heads, blocks;
  float* means;          // (heads, blocks, dim)
  float* extremes;       // (heads, blocks, 2, dim): the least value negated, and the largest. May be null.
  const float* weights;  // (heads, blocks, 64), for weighted sums in place of the means. May be null.
};

template <class T, int kDim>
__global__ void __launch_bounds__(kQuantizeThreads / 2) statistics_kernel(const StatisticsParams params) {
  constexpr int kThreads = kQuantizeThreads / 2, kParts = kThreads / (kDim / kRun), kRowsInPart = kBlockRows / kParts;
  __shared__ __align__(16) float partials[3][kParts][kDim];
  const Place place(params.x, params.heads, params.blocks);
  const int channel = threadIdx.x % (kDim / kRun) * kRun, part = threadIdx.x / (kDim / kRun);
  Pack<T, kRun> rows[kRowsInPart];
#pragma unroll
  for (int i = 0; i < kRowsInPart; ++i) rows[i] = place.load<T>(params.x, i * kParts + part, channel);
  Floats<kRun> sums = {}, lows = make_floats<kRun>([](int) { return -FLT_MAX; }), highs = lows;
#pragma unroll
  for (int i = 0; i < kRowsInPart; ++i) {
    if (i * kParts + part >= place.live) break;
    const Floats<kRun> row = rows[i].decode();
    const float weight = params.weights ? params.weights[place.index * kBlockRows + i * kParts + part] : 1.0f;
#pragma unroll
    for (int j = 0; j < kRun; ++j)
      sums[j] = fmaf(weight, row[j], sums[j]), lows[j] = fmaxf(lows[j], -row[j]), highs[j] = fmaxf(highs[j], row[j]);
  }
  store_floats(&partials[0][part][channel], sums);
  store_floats(&partials[1][part][channel], lows);
  store_floats(&partials[2][part][channel], highs);
  __syncthreads();
  for (int own = threadIdx.x; own < kDim; own += kThreads) {
    float sum = 0.0f, low = -FLT_MAX, high = -FLT_MAX;
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      sum += partials[0][i][own], low = fmaxf(low, partials[1][i][own]), high = fmaxf(high, partials[2][i][own]);
    }
    params.means[place.index * kDim + own] = params.weights ? sum : sum / max(place.live, 1);
    if (!params.extremes) continue;
    // The sum keeps a NaN that the maximum passes over.
    params.extremes[2 * place.index * kDim + own] = low;
    params.extremes[(2 * place.index + 1) * kDim + own] = sum == sum ? high : sum;
  }
}

// A Hadamard rotation without its factor, over a row that a quad shares. It spreads outlying channels over all others.
// The signs keep a row of like values from ending up in one channel.
template <int N>
CK_DEVICE void rotate_in_quad(Floats<N>& x) {
  const float own_sign = threadIdx.x % 4 == 3 ? -1.0f : 1.0f;
  x = make_floats<N>(
      [&](int i) { return (i & i >> 1 & 1) ^ (i >> 2 & i >> 3 & 1) ^ (i >> 4 & i >> 5 & 1) ? -x[i] : x[i]; });
#pragma unroll
  for (int bit = 1; bit < N; bit *= 2)
    x = make_floats<N>([&](int i) { return i & bit ? x[i ^ bit] - x[i] : x[i] + x[i ^ bit]; });
  x = make_floats<N>([&](int i) { return x[i] * own_sign; });
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const float sign = threadIdx.x & bit ? -1.0f : 1.0f;
    x = make_floats<N>([&](int i) { return fmaf(x[i], sign, shuffle_xor(x[i], bit)); });
  }
}

struct RowParams {
  Tokens x;
  int heads, blocks;
  uint8_t* codes;
  const float* centres;  // keys: (heads, dim)
  BlockFacts* facts;     // keys
  float* scales;         // queries
  float factor;          // queries
};

template <class T, int kDim>
__global__ void __launch_bounds__(kQuantizeThreads) quantize_rows_kernel(const RowParams params) {
  constexpr int kOwn = kDim / 4;
  const Place place(params.x, params.heads, params.blocks);
  const int row = threadIdx.x / 4, in_quad = threadIdx.x % 4;
  Pack<T, kRun> packs[kOwn / kRun];
#pragma unroll
  for (int run = 0; run < kOwn / kRun; ++run) packs[run] = place.load<T>(params.x, row, (4 * run + in_quad) * kRun);
  auto x = make_floats<kOwn>([&](int i) { return packs[i / kRun].decode()[i % kRun]; });
  if (params.facts && row < place.live) {
#pragma unroll
    for (int run = 0; run < kOwn / kRun; ++run) {
      const auto centre = load_floats<kRun>(params.centres + int64_t{place.head} * kDim + (4 * run + in_quad) * kRun);
#pragma unroll
      for (int i = 0; i < kRun; ++i) x[run * kRun + i] -= centre[i];
    }
  }
  rotate_in_quad(x);

  // After the rotation a NaN is in every channel.
  float peak = reduce_lanes(MaxMagnitude{}(peak_of(x), magnitude(x[0])), params.facts ? 8 : 4, MaxMagnitude{});
  if (params.facts) {
    __shared__ float peaks[kQuantizeThreads / kWarp][4];
    if (threadIdx.x % 8 == 0) peaks[threadIdx.x / kWarp][scale_group(row)] = peak;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < kQuantizeThreads / kWarp; ++warp)
      peak = MaxMagnitude{}(peak, peaks[warp][scale_group(row)]);
    BlockFacts& facts = params.facts[place.index];
    if (threadIdx.x < kWarp && threadIdx.x % 8 == 0) facts.scales[scale_group(row)] = peak / 127.0f;
    if (threadIdx.x == 0) *reinterpret_cast<int4*>(&facts.live) = make_int4(place.live, place.block * kBlockRows, 0, 0);
  } else if (in_quad == 0) {
    // Both rotations have left out their factor. The sign goes into the codes.
    params.scales[place.index * kBlockRows + row] = peak * (fabsf(params.factor) * (kLog2E / 127.0f / kDim));
  }

  const float to_codes = peak > 1e-30f ? copysignf(127.0f / peak, params.factor) : 0.0f;
  const auto word = [&](int first) {
    const auto code = [&](int i) { return __float_as_uint(fmaf(x[first + i], to_codes, kIntegerRounder)); };
    return low_bytes(code(0), code(1), code(2), code(3));
  };
#pragma unroll
  for (int chunk = 0; chunk < kOwn / kChunkBytes; ++chunk) {
    const int first = chunk * kChunkBytes, offset = chunk_offset(row, 4 * chunk + in_quad, kDim / kChunkBytes);
    *reinterpret_cast<uint4*>(params.codes + place.index * kBlockBytes<kDim> + offset) =
        make_uint4(word(first), word(first + 4), word(first + 8), word(first + 12));
  }
}

struct ValueParams {
  Tokens x;
  int heads, blocks;
  uint8_t* codes;
  const float* extremes;  // (heads, 2, dim), as the statistics have them
};

// A thread takes 8 channels of the 4 keys that make a word, and a quad then trades words to store whole chunks.
template <class T, int kDim>
__global__ void __launch_bounds__(2 * kDim) quantize_values_kernel(const ValueParams params) {
  const Place place(params.x, params.heads, params.blocks);
  const int in_quad = threadIdx.x % 4, channel = threadIdx.x / 4 % (kDim / kRun) * kRun,
            chunk = threadIdx.x / (kDim / 2);
  Pack<T, kRun> keys[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) keys[i] = place.load<T>(params.x, key_at(chunk * kChunkBytes + 4 * in_quad + i), channel);
  const float* const extremes = params.extremes + int64_t{place.head} * 2 * kDim + channel;
  const auto below = load_floats<kRun>(extremes), above = load_floats<kRun>(extremes + kDim);
  uint32_t words[2][4];
#pragma unroll
  for (int j = 0; j < kRun; ++j) {
    const float range = above[j] + below[j], to_unit = range > 1e-30f ? __fdividef(1.0f, range) : 0.0f;
    const auto code = [&](int i) {
      return __float_as_uint(fmaf(__saturatef((keys[i].decode()[j] + below[j]) * to_unit), 255.0f, kIntegerRounder));
    };
    words[j % 2][j / 2] = low_bytes(code(0), code(1), code(2), code(3));
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    transpose_in_quads(words[half]);
    const int offset = chunk_offset(channel + 2 * in_quad + half, chunk, kBlockRows / kChunkBytes);
    *reinterpret_cast<uint4*>(params.codes + place.index * kBlockBytes<kDim> + offset) =
        make_uint4(words[half][0], words[half][1], words[half][2], words[half][3]);
  }
}

}  // namespace ck::attention
