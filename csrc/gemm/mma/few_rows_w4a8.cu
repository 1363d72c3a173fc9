// Few rows of INT8 against a W4A8 weight, which becomes its INT8 steps in registers.
#include "gemm/mma/few_rows.cuh"
#include "w4a8/arguments.h"

namespace ck::gemm {
namespace {

// A run has kGroups factors: 1, or 4 for groups of 4 and 8 columns.
template <int kBits, int kGroups>
struct W4A8Weight {
  using Element = int8_t;
  using Sum = int32_t;
  static constexpr int kWords = w4a8::kRun / 4, kGainBits = 0;
  static constexpr const char* kName = "w4a8_few_rows";

  struct Raw {
    w4a8::Codes<kBits> codes;
    uint32_t factors[kGroups];
  };

  w4a8::Stored stored;
  IndexDivisor runs_per_group;

  static CK_DEVICE float* levels() {
    __shared__ float table[1 << kBits];
    return table;
  }

  CK_DEVICE void prepare() const { stored.fill_levels<kBits>(levels()); }

  CK_DEVICE Raw load(int row, int run) const {
    Raw raw{w4a8::Codes<kBits>::load(stored.row_codes(row), stored.runs, run)};
#pragma unroll
    for (int part = 0; part < kGroups; ++part) {
      const uint32_t group = stored.group_of<kGroups>(run, part, runs_per_group);
      raw.factors[part] = stored.s_rel.load_bits(stored.scale_index(row, group));
    }
    return raw;
  }

  CK_DEVICE bool decode(const Raw& raw, uint32_t (&words)[kWords]) const {
    const auto s_rel = make_floats<kGroups>([&](int part) { return stored.s_rel.from_bits(raw.factors[part]); });
    bool has_nan = false;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const float factor = s_rel[word * kGroups / kWords];
      const auto step = [&](int i) {
        return integer_bits(clamp_magnitude(levels()[raw.codes.get(4 * word + i)] * factor, w4a8::kLargestStep));
      };
      words[word] = __byte_perm(__byte_perm(step(0), step(1), 0x40), __byte_perm(step(2), step(3), 0x40), 0x5410);
      has_nan |= factor != factor;
    }
    return has_nan;
  }
};

void w4a8_few_rows(Call& call) {
  const Tensor a = as_few_rows(call.tensor("a").dtype_is(DType::kInt8));
  Tensor whole = a;
  whole.shape[0] = call.integer("outputs", 1, kMaxExtent);
  const w4a8::Stored stored = w4a8::read_stored(call, whole);
  if (stored.correction.data) throw WrongValue("correction: must be None");
  const IndexDivisor runs_per_group(ceil_div(stored.group_size, w4a8::kRun));
  const auto start = [&](auto weight) { multiply_few_rows(call, a, weight, stored.rows); };
  if (stored.group_size < w4a8::kRun) return start(W4A8Weight<4, 4>{stored, runs_per_group});
  if (stored.bits == 3) return start(W4A8Weight<3, 1>{stored, runs_per_group});
  if (stored.bits == 4) return start(W4A8Weight<4, 1>{stored, runs_per_group});
  if (stored.bits == 5) return start(W4A8Weight<5, 1>{stored, runs_per_group});
  start(W4A8Weight<6, 1>{stored, runs_per_group});
}

const Binding kBinding("w4a8_few_rows", w4a8_few_rows);

}  // namespace
}  // namespace ck::gemm
