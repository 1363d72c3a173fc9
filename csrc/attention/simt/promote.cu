// attention/promote.cuh on core/byte_tile.cuh.
#include "attention/promote.cuh"

#include "attention/simt/softmax.cuh"

namespace ck::attention {
namespace {

template <int kDim>
class TileLanes {
  using Softmax = TileSoftmax<kDim, true>;

 public:
  static constexpr int kRows = 1;
  static constexpr float kUnit = Softmax::kUnit;

  static CK_DEVICE int row(int) { return tile_column(); }
  static CK_DEVICE int owner(int) { return 0; }
  static CK_DEVICE int column(int i) { return Softmax::first_key() + Softmax::key_step(i); }
  static CK_DEVICE bool leads() { return tile_row() == 0; }

  static CK_DEVICE void score(Scores& scores, const uint8_t* means, const float* scales, const uint8_t* keys,
                              const BlockFacts& facts, const int (&live)[kRows]) {
    Softmax::score(scores, means, row(0), scales[row(0)], keys, facts, live[0]);
  }

  CK_DEVICE void add(const Scores& scores, const uint8_t* values) { softmax_.add(scores, values); }
  CK_DEVICE float reference(int) const { return softmax_.reference(); }
  CK_DEVICE float total(int) const { return softmax_.total(); }
  CK_DEVICE float sum(int, int i) const { return softmax_.sums[i / kTileSums][i % kTileSums]; }
  static CK_DEVICE int channel(int i) { return Softmax::channel(i / kTileSums) + i % kTileSums; }

 private:
  Softmax softmax_;
};

const Binding kBinding("simt_promote_keys", [](Call& call) { promotion::promote_keys<TileLanes>(call, "simt"); });

}  // namespace
}  // namespace ck::attention
