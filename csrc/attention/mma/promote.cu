// attention/promote.cuh on mma.sync.
#include "attention/promote.cuh"

#include "attention/softmax.cuh"
#include "core/mma.cuh"

namespace ck::attention {
namespace {

template <int kDim>
class MmaLanes {
 public:
  static constexpr int kRows = 2;
  static constexpr float kUnit = Softmax<kDim>::kUnit;

  static CK_DEVICE int row(int own) { return own * 8 + threadIdx.x % kWarp / 4; }
  static CK_DEVICE int owner(int i) { return i % 4 / 2; }
  static CK_DEVICE int column(int i) { return i / 4 * 8 + 2 * in_quad() + i % 2; }
  static CK_DEVICE bool leads() { return in_quad() == 0; }

  static CK_DEVICE void score(Scores& scores, const uint8_t* means, const float* row_scales, const uint8_t* keys,
                              const BlockFacts& facts, const int (&live)[kRows]) {
    const float key_scale = facts.scales[in_quad()];
    int32_t products[8][4] = {};
    multiply_keys(products, means, keys);
    const float scales[] = {row_scales[row(0)] * key_scale, row_scales[row(1)] * key_scale};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float score = __fmul_rn(static_cast<float>(products[i / 4][i % 4]), scales[owner(i)]);
      scores[i / 4][i % 4] = column(i) < live[owner(i)] ? score : minus_infinity();
    }
  }

  CK_DEVICE void add(const Scores& scores, const uint8_t* values) {
    Exponents<1> exponents;
    exponents.set(0, scores);
    softmax_.admit(exponents);
    const Weights weights = softmax_.weigh(exponents, 0);
    const auto* const words = reinterpret_cast<const uint32_t*>(values) + threadIdx.x % kWarp;
#pragma unroll
    for (int tile = 0; tile < kDim / 8; ++tile) {
      int32_t products[4] = {};
      const auto word = [&](int chunk) { return words[(4 * tile + chunk) * kWarp]; };
      multiply_add(uint8_t{}, products, weights.words[0], word(0), word(1));
      multiply_add(uint8_t{}, products, weights.words[1], word(2), word(3));
      softmax_.add(tile, products, weights);
      if (kDim == 256 && tile % 8 == 7) limit_reordering(products[0] < 0);
    }
  }

  CK_DEVICE float reference(int own) const { return softmax_.reference(own); }
  CK_DEVICE float total(int own) const { return softmax_.total(own); }
  CK_DEVICE float sum(int own, int i) const { return softmax_.sums[i / 2][2 * own + i % 2]; }
  static CK_DEVICE int channel(int i) { return i / 2 * 8 + 2 * in_quad() + i % 2; }

 private:
  static CK_DEVICE int in_quad() { return threadIdx.x % 4; }

  // A sum does not depend on the order of its terms, so each lane reads whole chunks of both operands.
  static CK_DEVICE void multiply_keys(int32_t (&products)[8][4], const uint8_t* means, const uint8_t* keys) {
    constexpr int kBand = 8 * kDim;
    const int own = chunk_offset(row(0), in_quad(), kDim / kChunkBytes);
    means += own, keys += own;
#pragma unroll(kDim == 256 ? 1 : 2)
    for (int offset = 0; offset < kBand; offset += 4 * kTileBytes) {
      const auto upper = Pack<uint8_t, 16>::load(means + offset),
                 lower = Pack<uint8_t, 16>::load(means + kBand + offset);
#pragma unroll
      for (int tile = 0; tile < 8; ++tile) {
        const auto key = Pack<uint8_t, 16>::load(keys + tile * kBand + offset);
#pragma unroll
        for (int k = 0; k < 4; k += 2) {
          const uint32_t left[] = {upper.words[k], lower.words[k], upper.words[k + 1], lower.words[k + 1]};
          multiply_add(int8_t{}, products[tile], left, key.words[k], key.words[k + 1]);
        }
      }
    }
  }

  Softmax<kDim> softmax_;
};

const Binding kBinding("promote_keys", [](Call& call) { promotion::promote_keys<MmaLanes>(call, "mma"); });

}  // namespace
}  // namespace ck::attention
