// From float q, k and v to the blocks of attention/layout.cuh. A thread block takes one block of one head.
#pragma once

#include "attention/quad_row.cuh"
#include "core/quads.cuh"

namespace ck::attention {

constexpr int kQuantizeThreads = 4 * kBlockRows;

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
  const Place place(params.x, params.heads, params.blocks);
  const int row = threadIdx.x / 4;
  const bool is_live = row < place.live;
  uint8_t* const codes = params.codes + place.index * kBlockBytes<kDim>;
  const int64_t offset = is_live ? params.x.offset(place.head, place.block * kBlockRows + row) : 0;
  QuadRow<kDim> x;
  x.load(static_cast<const T*>(params.x.data) + offset, is_live ? params.x.channels : 0);
  if (!params.facts) {
    const float scale = x.store_query(codes, row, params.factor);
    if (threadIdx.x % 4 == 0) params.scales[place.index * kBlockRows + row] = scale;
    return;
  }
  if (is_live) x.add(params.centres + int64_t{place.head} * kDim, -1.0f);
  x.rotate();

  __shared__ float peaks[kQuantizeThreads / kWarp][4];
  float peak = x.peak(8);
  if (threadIdx.x % 8 == 0) peaks[threadIdx.x / kWarp][scale_group(row)] = peak;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < kQuantizeThreads / kWarp; ++warp)
    peak = MaxMagnitude{}(peak, peaks[warp][scale_group(row)]);
  BlockFacts& facts = params.facts[place.index];
  if (threadIdx.x < kWarp && threadIdx.x % 8 == 0) facts.scales[scale_group(row)] = peak * (1.0f / 127.0f);
  if (threadIdx.x == 0) *reinterpret_cast<int4*>(&facts.live) = make_int4(place.live, place.block * kBlockRows, 0, 0);
  x.store_codes(codes, row, peak);
}

struct ValueParams {
  Tokens x;
  int heads, blocks;
  uint8_t* codes;
  const float* extremes;  // (heads, 2, dim): the value of code 0, negated, and that of code 255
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
