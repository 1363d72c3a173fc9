// The online softmax of 16 queries to a warp, in float16 or bfloat16 on mma.sync.
#pragma once

#include "core/async_copy.cuh"
#include "core/exponential.cuh"
#include "core/mma.cuh"
#include "core/pack.cuh"

namespace ck {

// In shared memory. Two of these fit into the 48 KB that a kernel gets without asking.
template <int kDim>
struct KeyChunk {
  // The padding spreads the rows of a tile over all banks.
  static constexpr int kRun = 8, kKeys = kDim > 64 ? 4096 / kDim : 64, kPitch = kDim + kRun;

  __align__(16) uint16_t keys[kKeys][kPitch], values[kKeys][kPitch];
};

// A lane's share of its warp's rows, laid out as core/mma.cuh says: two channels of each run of 8, for two rows.
// The warp sums kWidth of the values' channels.
template <class T, int kDim, int kWidth = kDim>
struct HalfRows {
  static constexpr int kSumRuns = kWidth / KeyChunk<kDim>::kRun;
  static constexpr int kRun = KeyChunk<kDim>::kRun, kRuns = kDim / kRun, kTiles = KeyChunk<kDim>::kKeys / 8;

  uint32_t queries[kRuns / 2][4];
  float sums[kSumRuns][4] = {}, peak[2] = {-FLT_MAX, -FLT_MAX}, total[2] = {};

  static CK_DEVICE int row(int half) { return threadIdx.x % kWarp / 4 + 8 * half; }
  static CK_DEVICE int channel(int run) { return run * kRun + threadIdx.x % 4 * 2; }

  CK_DEVICE uint32_t& query(int half, int run) { return queries[run / 2][run % 2 * 2 + half]; }

  // Zeros where `source` is null, and past the channels.
  CK_DEVICE void load_query(int half, const uint16_t* source, int channels) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      query(half, run) = source && run * kRun < channels ? Pack<uint16_t, 2>::load(source + channel(run)).words[0] : 0;
  }

  // `sees(half, tile, second)` is about this lane's first or second key in a tile of 8.
  template <class Sees>
  CK_DEVICE void meet(const KeyChunk<kDim>& chunk, float scale, Sees sees, int first_channel = 0) {
    const int lane = threadIdx.x % kWarp;
    float scores[kTiles][4] = {};
    uint32_t right[4];
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
#pragma unroll
      for (int tile = 0; tile < kTiles; tile += 2) {
        load_tiles(right,
                   shared_address(&chunk.keys[8 * tile + lane / 16 * 8 + lane % 8][16 * step + lane / 8 % 2 * 8]));
        multiply_add(T{}, scores[tile], queries[step], right[0], right[1]);
        multiply_add(T{}, scores[tile + 1], queries[step], right[2], right[3]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      float& score = scores[i / 4][i % 4];
      score = sees(i % 4 / 2, i / 4, i % 2) ? score * scale : -INFINITY;
    }
    weigh(scores);
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += 2) {
      const float (&low)[4] = scores[tile], (&high)[4] = scores[tile + 1];
      const uint32_t weights[4] = {Format<T>::encode(low[0], low[1]), Format<T>::encode(low[2], low[3]),
                                   Format<T>::encode(high[0], high[1]), Format<T>::encode(high[2], high[3])};
#pragma unroll
      for (int run = 0; run < kSumRuns; run += 2) {
        const uint16_t* const values = chunk.values[8 * tile + lane % 16] + first_channel;
        load_tiles_transposed(right, shared_address(values + (run + lane / 16) * kRun));
        multiply_add(T{}, sums[run], weights, right[0], right[1]);
        multiply_add(T{}, sums[run + 1], weights, right[2], right[3]);
      }
    }
  }

  // Over the four lanes that share a row.
  static CK_DEVICE float row_sum(float own) {
    own += shuffle_xor(own, 1);
    return own + shuffle_xor(own, 2);
  }

 private:
  // Turns scores into weights.
  CK_DEVICE void weigh(float (&scores)[kTiles][4]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float raised = peak[half];
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) raised = fmaxf(raised, scores[i / 2][2 * half + i % 2]);
      raised = fmaxf(raised, shuffle_xor(raised, 1));
      raised = fmaxf(raised, shuffle_xor(raised, 2));
      const float factor = power_of_two(peak[half] - raised);
      peak[half] = raised, total[half] *= factor;
#pragma unroll
      for (int i = 0; i < 2 * kSumRuns; ++i) sums[i / 2][2 * half + i % 2] *= factor;
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        total[half] += score = power_of_two(score - raised);
      }
    }
  }
};

}  // namespace ck
