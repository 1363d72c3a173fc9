// The online softmax of a warp's 16 queries on core/byte_tile.cuh. Keys and channels are the tiles' rows, so two lanes
// share a query, and each lane's weights are in the order in which the product with v needs them.
#pragma once

#include "attention/weighing.cuh"
#include "core/byte_tile.cuh"
#include "core/scheduling.cuh"

namespace ck::attention {

// kIsGlobal: keys and values are read from global memory, where only a branch keeps all loads from starting at once.
template <int kDim, bool kIsGlobal = false>
class TileSoftmax {
 public:
  static constexpr float kUnit = 1.0f / 255.0f;
  float sums[kDim / kTileSize][kTileSums] = {};

  // The lane's score i is that of key first_key() + key_step(i).
  static CK_DEVICE int first_key() { return tile_row() / 2; }
  static CK_DEVICE int key_step(int i) { return key_at(i / kTileSums * kTileSize + i % kTileSums); }
  // Of the first of its sums for a tile.
  static CK_DEVICE int channel(int tile) { return tile * kTileSize + tile_row(); }

  // For row `row` of the block `queries`. The keys from `live` on get minus infinity.
  static CK_DEVICE void score(Scores& scores, const uint8_t* queries, int row, float scale, const uint8_t* keys,
                              const BlockFacts& facts, int live) {
    constexpr int kChunks = kDim / kChunkBytes;
    int32_t products[kKeyTiles][kTileSums] = {};
#pragma unroll 1
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const TileRun query = TileRun::load(queries + chunk_offset(row, chunk, kChunks));
#pragma unroll
      for (int tile = 0; tile < kKeyTiles; ++tile) {
        if (!CK_WMMA) limit_hoisting();
        const uint8_t* const first = keys + chunk_offset(tile * kTileSize, chunk, kChunks);
        const TileRows rows([&](int position) { return first + chunk_offset(key_at(position), 0, kChunks); });
        rows.multiply_add(int8_t{}, products[tile], query);
        if (kIsGlobal) limit_reordering(products[tile][0] == INT32_MIN);
      }
    }
    const float scales[] = {scale * own_scales(facts)[0], scale * own_scales(facts)[1]};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float product = static_cast<float>(products[i / kTileSums][i % kTileSums]);
      scores[i / 4][i % 4] =
          key_step(i) < live - first_key() ? unfused_product(product, scales[i / 4 % 2]) : minus_infinity();
    }
  }

  // A byte cannot hold NaN, so scales that are not finite spoil the total instead.
  CK_DEVICE void note_scales(float scale, const BlockFacts& facts) {
    total_ = fmaf(scale * (own_scales(facts)[0] + own_scales(facts)[1]), 0.0f, total_);
  }

  // The weights become uint8 relative to the largest of the block.
  CK_DEVICE void add(const Scores& scores, const uint8_t* values) {
    float peak = -FLT_MAX;
#pragma unroll
    for (int i = 0; i < 32; ++i) peak = fmaxf(peak, scores[i / 4][i % 4]);
    peak = fmaxf(peak, shuffle_xor(peak, kTileSize));
    if (peak - reference_ > kHeadroom) raise_reference(peak);
    const float factor = power_of_two(peak - reference_);
    int32_t total = 0;
    const auto weigh = [&](const float (&four)[4]) {
      const auto byte = [&](int i) { return integer_bits(power_of_two((four[i] - peak) + kFullByte)); };
      const uint32_t word = low_bytes(byte(0), byte(1), byte(2), byte(3));
      total = add_dot_product<uint8_t>(word, 0x01010101u, total);
      return word;
    };
    TileRun weights[kKeyTiles];
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile)
      weights[tile] = TileRun::from_halves(weigh(scores[2 * tile]), weigh(scores[2 * tile + 1]));
    total_ = fmaf(static_cast<float>(total), factor, total_);
#pragma unroll
    for (int tile = 0; tile < kDim / kTileSize; ++tile) {
      int32_t products[kTileSums] = {};
#pragma unroll
      for (int chunk = 0; chunk < kKeyTiles; ++chunk) {
        if (!CK_WMMA || chunk == 0) limit_hoisting();
        const uint8_t* const first = values + chunk_offset(tile * kTileSize, chunk, kKeyTiles);
        const TileRows rows([&](int own) { return first + chunk_offset(own, 0, kKeyTiles); });
        rows.multiply_add(uint8_t{}, products, weights[chunk]);
        if (kIsGlobal) limit_reordering(products[0] < 0);
      }
#pragma unroll
      for (int i = 0; i < kTileSums; ++i) sums[tile][i] = fmaf(static_cast<float>(products[i]), factor, sums[tile][i]);
    }
  }

  // The weights add up to this times kUnit times 2^reference. `sums` are in the same units, times the codes of v.
  CK_DEVICE float total() const { return total_ + shuffle_xor(total_, kTileSize); }
  CK_DEVICE float reference() const { return reference_; }

 private:
  static constexpr int kKeyTiles = kBlockRows / kTileSize;

  static CK_DEVICE const float* own_scales(const BlockFacts& facts) { return facts.scales + scale_group(first_key()); }

  CK_DEVICE void raise_reference(float peak) {
    const float shrink = power_of_two(reference_ - peak);
    reference_ = peak, total_ *= shrink;
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) sums[i / kTileSums][i % kTileSums] *= shrink;
  }

  float reference_ = -FLT_MAX, total_ = 0.0f;
};

}  // namespace ck::attention
