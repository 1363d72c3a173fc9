// The online softmax of a warp's 16 queries on core/simt/int8_tile.cuh. The scores and PV are computed transposed, so
// two lanes share a query, and each lane's probabilities are already in the order that PV needs.
#pragma once

#include "attention/probabilities.cuh"
#include "core/scheduling.cuh"
#include "core/simt/int8_tile.cuh"

namespace ck::attention {

// kIsGlobal: K and V are read from global memory, where only a branch keeps ptxas from hoisting all the loads.
template <int kHeadDim, bool kIsGlobal = false>
class TileSoftmax {
 public:
  static constexpr float kUnit = 1.0f / 255.0f;
  float acc[kHeadDim / kTileSize][kTileAcc] = {};

  // The lane's score i is that of key first_key() + key_step(i).
  static CK_DEVICE int first_key() { return tile_row() / 2; }
  static CK_DEVICE int key_step(int i) { return key_at(i / kTileAcc * kTileSize + i % kTileAcc); }
  // The first channel of the lane's accumulator for a tile.
  static CK_DEVICE int channel(int tile) { return tile * kTileSize + tile_row(); }

  // QK^T for row `row` of the block `queries`. The keys from `length` on get -inf.
  static CK_DEVICE void score(Scores& scores, const uint8_t* queries, int row, float scale, const uint8_t* keys,
                              const KeyBlockMeta& meta, int length) {
    constexpr int kChunks = kHeadDim / kChunkBytes;
    int32_t mma_acc[kKeyTiles][kTileAcc] = {};
#pragma unroll 1
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const TileFragment query = TileFragment::load(queries + chunk_offset(row, chunk, kChunks));
#pragma unroll
      for (int tile = 0; tile < kKeyTiles; ++tile) {
        if (!CK_WMMA) limit_hoisting();
        const uint8_t* const first = keys + chunk_offset(tile * kTileSize, chunk, kChunks);
        const TileOperandA rows([&](int position) { return first + chunk_offset(key_at(position), 0, kChunks); });
        rows.mma(int8_t{}, mma_acc[tile], query);
        if (kIsGlobal) limit_reordering(mma_acc[tile][0] == INT32_MIN);
      }
    }
    const float scales[] = {scale * own_scales(meta)[0], scale * own_scales(meta)[1]};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float dot_product = static_cast<float>(mma_acc[i / kTileAcc][i % kTileAcc]);
      scores[i / 4][i % 4] =
          key_step(i) < length - first_key() ? unfused_mul(dot_product, scales[i / 4 % 2]) : negative_infinity();
    }
  }

  // A uint8 cannot hold NaN, so scales that are not finite make the row sum NaN instead.
  CK_DEVICE void propagate_nan(float scale, const KeyBlockMeta& meta) {
    row_sum_ = fmaf(scale * (own_scales(meta)[0] + own_scales(meta)[1]), 0.0f, row_sum_);
  }

  // Softmax and PV for one block. The probabilities become uint8 relative to the block's max.
  CK_DEVICE void add(const Scores& scores, const uint8_t* values) {
    float block_max = -FLT_MAX;
#pragma unroll
    for (int i = 0; i < 32; ++i) block_max = fmaxf(block_max, scores[i / 4][i % 4]);
    block_max = fmaxf(block_max, shuffle_xor(block_max, kTileSize));
    if (block_max - row_max_ > kRescaleThreshold) rescale_to(block_max);
    const float block_scale = fast_exp2(block_max - row_max_);
    int32_t row_sum = 0;
    const auto compute_probs = [&](const float (&four)[4]) {
      const auto byte = [&](int i) { return integer_bits(fast_exp2((four[i] - block_max) + kLog2Of255)); };
      const uint32_t word = low_bytes(byte(0), byte(1), byte(2), byte(3));
      row_sum = dp4a<uint8_t>(word, 0x01010101u, row_sum);
      return word;
    };
    TileFragment probs[kKeyTiles];
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile)
      probs[tile] = TileFragment::from_halves({{compute_probs(scores[2 * tile]), compute_probs(scores[2 * tile + 1])}});
    row_sum_ = fmaf(static_cast<float>(row_sum), block_scale, row_sum_);
#pragma unroll
    for (int tile = 0; tile < kHeadDim / kTileSize; ++tile) {
      int32_t mma_acc[kTileAcc] = {};
#pragma unroll
      for (int chunk = 0; chunk < kKeyTiles; ++chunk) {
        if (!CK_WMMA || chunk == 0) limit_hoisting();
        const uint8_t* const first = values + chunk_offset(tile * kTileSize, chunk, kKeyTiles);
        const TileOperandA rows([&](int channel_row) { return first + chunk_offset(channel_row, 0, kKeyTiles); });
        rows.mma(uint8_t{}, mma_acc, probs[chunk]);
        if (kIsGlobal) limit_reordering(mma_acc[0] < 0);
      }
#pragma unroll
      for (int i = 0; i < kTileAcc; ++i) acc[tile][i] = fmaf(static_cast<float>(mma_acc[i]), block_scale, acc[tile][i]);
    }
  }

  // The probabilities add up to this * kUnit * 2^row_max. `acc` is in the same units, times V's codes.
  CK_DEVICE float row_sum() const { return row_sum_ + shuffle_xor(row_sum_, kTileSize); }
  CK_DEVICE float row_max() const { return row_max_; }

 private:
  static constexpr int kKeyTiles = kBlockSize / kTileSize;

  static CK_DEVICE const float* own_scales(const KeyBlockMeta& meta) { return meta.scales + scale_group(first_key()); }

  CK_DEVICE void rescale_to(float block_max) {
    const float rescale = fast_exp2(row_max_ - block_max);
    row_max_ = block_max, row_sum_ *= rescale;
#pragma unroll
    for (int i = 0; i < kHeadDim / 2; ++i) acc[i / kTileAcc][i % kTileAcc] *= rescale;
  }

  float row_max_ = -FLT_MAX, row_sum_ = 0.0f;
};

}  // namespace ck::attention
