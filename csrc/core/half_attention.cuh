// The online softmax of 16 or 32 queries to a warp, in float16 or bfloat16 on mma.sync.
#pragma once

#include "core/async_copy.cuh"
#include "core/exponential.cuh"
#include "core/mma.cuh"
#include "core/pack.cuh"

namespace ck {

// In shared memory, and at most 17 KB.
template <int kDim>
struct KeyChunk {
  // The padding spreads the rows of a tile over all banks.
  static constexpr int kRun = 8, kKeys = kDim > 128 ? 16 : 32, kPitch = kDim + kRun;

  __align__(16) uint16_t keys[kKeys][kPitch], values[kKeys][kPitch];
};

// Which weights a row's total adds up. The tensor core adds the rounded ones, as it sums values that are all 1. That
// takes fewer instructions and suits the mean, but would leave the total's logarithm only 16 bits.
enum class Totals { kExact, kRounded };

// A lane's share of its warp's rows, laid out as core/mma.cuh says: two channels of each run of 8, for kOwn rows.
// The warp sums kWidth of the values' channels.
template <class T, int kDim, int kWidth, int kOwn, Totals kTotals>
struct HalfRows {
  using Chunk = KeyChunk<kDim>;
  static constexpr int kRun = Chunk::kRun, kRuns = kDim / kRun, kSumRuns = kWidth / kRun;
  static constexpr int kTiles = Chunk::kKeys / 8, kBlocks = kOwn / 2;

  uint32_t queries[kBlocks][kRuns / 2][4];
  float sums[kBlocks][kSumRuns + 1][4] = {}, peak[kOwn];

  CK_DEVICE HalfRows() {
#pragma unroll
    for (int own = 0; own < kOwn; ++own) peak[own] = -FLT_MAX;
  }

  // Among the warp's rows. A lane's own are neighbours.
  static CK_DEVICE int row(int own) { return threadIdx.x % kWarp / 4 * kOwn + own; }
  static CK_DEVICE int channel(int run) { return run * kRun + threadIdx.x % 4 * 2; }

  CK_DEVICE uint32_t& query(int own, int run) { return queries[own / 2][run / 2][run % 2 * 2 + own % 2]; }
  CK_DEVICE float& sum(int own, int run, int second) { return sums[own / 2][run][own % 2 * 2 + second]; }
  // An exact one is spread over the four lanes that share the row.
  CK_DEVICE float& total(int own) { return sum(own, kSumRuns, 0); }

  // `sees(own, tile, second)` is about this lane's first or second key in a tile of 8.
  template <class Sees>
  CK_DEVICE void meet(const Chunk& chunk, float scale, Sees sees, int first_channel = 0) {
    Scores scores = {};
    multiply_keys(chunk, scores);
#pragma unroll
    for (int i = 0; i < 2 * kTiles * kOwn; ++i) {
      const int own = i % kOwn, key = i / kOwn;
      scores.at(own, key) = sees(own, key / 2, key % 2) ? scores.at(own, key) * scale : -INFINITY;
    }
    follow_peaks(scores);
#pragma unroll
    for (int i = 0; i < 2 * kTiles * kOwn; ++i) {
      float& score = scores.at(i % kOwn, i / kOwn);
      score = power_of_two(score - peak[i % kOwn]);
      if (kTotals == Totals::kExact) total(i % kOwn) += score;
    }
    add_values(chunk, scores, first_channel);
  }

 private:
  // A weight may reach 2 to this power, so that most chunks leave the peaks as they are, and the sums with them.
  static constexpr float kHeadroom = 8;

  struct Scores {
    float tiles[kBlocks][kTiles][4];

    CK_DEVICE float& at(int own, int key) { return tiles[own / 2][key / 2][own % 2 * 2 + key % 2]; }
  };

  CK_DEVICE void multiply_keys(const Chunk& chunk, Scores& scores) const {
    const int lane = threadIdx.x % kWarp;
    const uint32_t first = shared_address(&chunk.keys[lane / 16 * 8 + lane % 8][lane / 8 % 2 * kRun]);
    // With few tiles, one chain of products for each would leave the tensor core waiting.
    constexpr bool kInTwoChains = kBlocks * kTiles < 4;
    Scores others = {};
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      Scores& chain = kInTwoChains && step % 2 ? others : scores;
#pragma unroll
      for (int tile = 0; tile < kTiles; tile += 2) {
        uint32_t right[4];
        load_tiles(right, first + 8 * tile * sizeof(chunk.keys[0]) + 32 * step);
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          multiply_add(T{}, chain.tiles[block][tile], queries[block][step], right[0], right[1]);
          multiply_add(T{}, chain.tiles[block][tile + 1], queries[block][step], right[2], right[3]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kTiles * kOwn && kInTwoChains; ++i)
      scores.at(i % kOwn, i / kOwn) += others.at(i % kOwn, i / kOwn);
  }

  CK_DEVICE void follow_peaks(Scores& scores) {
    float highest[kOwn];
    bool outgrows = false;
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      highest[own] = scores.at(own, 0);
#pragma unroll
      for (int key = 1; key < 2 * kTiles; ++key) highest[own] = fmaxf(highest[own], scores.at(own, key));
      outgrows |= highest[own] - peak[own] > kHeadroom;
    }
    if (!any_lane(outgrows)) return;
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      float raised = fmaxf(peak[own], highest[own]);
      raised = fmaxf(raised, shuffle_xor(raised, 1));
      raised = fmaxf(raised, shuffle_xor(raised, 2));
      const float factor = power_of_two(peak[own] - raised);
      peak[own] = raised, total(own) *= factor;
#pragma unroll
      for (int i = 0; i < 2 * kSumRuns; ++i) sum(own, i / 2, i % 2) *= factor;
    }
  }

  CK_DEVICE void add_values(const Chunk& chunk, const Scores& weights, int first_channel) {
    const int lane = threadIdx.x % kWarp;
    const uint32_t first = shared_address(&chunk.values[lane % 16][first_channel + lane / 16 * kRun]);
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += 2) {
      uint32_t left[kBlocks][4];
#pragma unroll
      for (int i = 0; i < 4 * kBlocks; ++i) {
        const float (&four)[4] = weights.tiles[i / 4][tile + i % 4 / 2];
        left[i / 4][i % 4] = Format<T>::encode(four[i % 2 * 2], four[i % 2 * 2 + 1]);
      }
#pragma unroll
      for (int run = 0; run < kSumRuns; run += 2) {
        uint32_t right[4];
        load_tiles_transposed(right, first + 8 * tile * sizeof(chunk.values[0]) + 16 * run);
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          multiply_add(T{}, sums[block][run], left[block], right[0], right[1]);
          multiply_add(T{}, sums[block][run + 1], left[block], right[2], right[3]);
        }
      }
      constexpr uint32_t kOnes = std::is_same_v<T, Float16> ? 0x3c003c00 : 0x3f803f80;
#pragma unroll
      for (int block = 0; block < kBlocks && kTotals == Totals::kRounded; ++block)
        multiply_add(T{}, sums[block][kSumRuns], left[block], kOnes, kOnes);
    }
  }
};

}  // namespace ck
