// attention/sol/promote.cuh on mma.sync.
#include "attention/sol/promote.cuh"

#include "attention/softmax.cuh"
#include "core/mma.cuh"

namespace ck::attention {
namespace {

template <int kHeadDim>
class MmaLayout {
 public:
  static constexpr int kRows = 2;
  static constexpr float kUnit = Softmax<kHeadDim>::kUnit;

  static CK_DEVICE int row(int r) { return r * 8 + threadIdx.x % kWarpSize / 4; }
  static CK_DEVICE int row_of(int i) { return i % 4 / 2; }
  static CK_DEVICE int column(int i) { return i / 4 * 8 + 2 * quad_lane() + i % 2; }
  static CK_DEVICE bool is_leader() { return quad_lane() == 0; }

  static CK_DEVICE void score(Scores& scores, const uint8_t* means, const float* row_scales, const uint8_t* keys,
                              const KeyBlockMeta& meta, const int (&length)[kRows]) {
    const float key_scale = meta.scales[quad_lane()];
    int32_t mma_acc[8][4] = {};
    gemm_qk(mma_acc, means, keys);
    const float scales[] = {row_scales[row(0)] * key_scale, row_scales[row(1)] * key_scale};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float score = __fmul_rn(static_cast<float>(mma_acc[i / 4][i % 4]), scales[row_of(i)]);
      scores[i / 4][i % 4] = column(i) < length[row_of(i)] ? score : negative_infinity();
    }
  }

  CK_DEVICE void add(const Scores& scores, const uint8_t* values) {
    ShiftedScores<1> shifted;
    shifted.set(0, scores);
    shifted.shift();
    Probs<1> probs;
    probs.compute(shifted);
    const StepWeights weights = softmax_.weigh(probs);
    const auto* const words = reinterpret_cast<const uint32_t*>(values) + threadIdx.x % kWarpSize;
#pragma unroll
    for (int tile = 0; tile < kHeadDim / 8; ++tile) {
      int32_t mma_acc[4] = {};
      const auto word = [&](int chunk) { return words[(4 * tile + chunk) * kWarpSize]; };
      mma(uint8_t{}, mma_acc, probs.words[0], word(0), word(1));
      mma(uint8_t{}, mma_acc, probs.words[1], word(2), word(3));
      softmax_.add(tile, mma_acc, weights);
      if (kHeadDim == 256 && tile % 8 == 7) limit_reordering(mma_acc[0] < 0);
    }
  }

  CK_DEVICE float row_max(int r) const { return softmax_.row_max(r); }
  CK_DEVICE float row_sum(int r) const { return softmax_.row_sum(r); }
  CK_DEVICE float sum(int r, int i) const { return softmax_.acc[i / 2][2 * r + i % 2]; }
  static CK_DEVICE int channel(int i) { return i / 2 * 8 + 2 * quad_lane() + i % 2; }

 private:
  static CK_DEVICE int quad_lane() { return threadIdx.x % 4; }

  // A dot product does not depend on the order of its terms, so each lane loads 16 contiguous bytes of both operands.
  static CK_DEVICE void gemm_qk(int32_t (&mma_acc)[8][4], const uint8_t* means, const uint8_t* keys) {
    constexpr int kBand = 8 * kHeadDim;
    const int r = chunk_offset(row(0), quad_lane(), kHeadDim / kChunkBytes);
    means += r, keys += r;
#pragma unroll(kHeadDim == 256 ? 1 : 2)
    for (int offset = 0; offset < kBand; offset += 4 * kTileBytes) {
      const auto upper = Pack<uint8_t, 16>::load(means + offset),
                 lower = Pack<uint8_t, 16>::load(means + kBand + offset);
#pragma unroll
      for (int tile = 0; tile < 8; ++tile) {
        const auto key = Pack<uint8_t, 16>::load(keys + tile * kBand + offset);
#pragma unroll
        for (int k = 0; k < 4; k += 2) {
          const uint32_t a[] = {upper.words[k], lower.words[k], upper.words[k + 1], lower.words[k + 1]};
          mma(int8_t{}, mma_acc[tile], a, key.words[k], key.words[k + 1]);
        }
      }
    }
  }

  Softmax<kHeadDim> softmax_;
};

const Binding kBinding("promote_keys_mma",
                       [](Call& call) { promotion::promote_keys<MmaLayout>(call, {"mma", "promote_keys_mma"}); });

}  // namespace
}  // namespace ck::attention
