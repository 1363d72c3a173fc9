// Few rows of INT8 against a W4A8 weight, which becomes its INT8 steps in registers.
#include "gemm/mma/few_rows.cuh"
#include "w4a8/arguments.h"

namespace ck::gemm {
namespace {

// Four steps in one word. `level(i)` gives their levels.
template <class Level>
CK_DEVICE uint32_t pack_steps(float s_rel, Level level) {
  const auto step = [&](int i) { return integer_bits(clamp_magnitude(level(i) * s_rel, w4a8::kLargestStep)); };
  // low_bytes would compute all four first, which changes the schedule that is tuned for Hopper.
  return __byte_perm(__byte_perm(step(0), step(1), 0x40), __byte_perm(step(2), step(3), 0x40), 0x5410);
}

// A run has kGroups factors: 1, or 4 for groups of 4 and 8 columns.
template <int kBits, int kGroups>
struct W4A8Weight {
  using Element = int8_t;
  using Sum = int32_t;
  static constexpr int kPieces = 1, kGainBits = 0;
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

  CK_DEVICE bool has_nan(const Raw& raw) const {
    bool found = false;
#pragma unroll
    for (int part = 0; part < kGroups; ++part) found |= isnan(stored.s_rel.from_bits(raw.factors[part]));
    return found;
  }

  CK_DEVICE Piece decode(const Raw& raw, int) const {
    Piece steps;
#pragma unroll
    for (int word = 0; word < kPieceWords; ++word) {
      const float s_rel = stored.s_rel.from_bits(raw.factors[word * kGroups / kPieceWords]);
      steps.words[word] = pack_steps(s_rel, [&](int i) { return levels()[raw.codes.get(4 * word + i)]; });
    }
    return steps;
  }
};

// The usual format: 4 bits, and an e4m3 factor for each 16 columns. There are only 256 such factors, so a table can
// hold the 16 steps of each, and byte permutations look the codes up four at a time.
struct TabledWeight {
  using Element = int8_t;
  using Sum = int32_t;
  static constexpr int kPieces = 2, kGainBits = 0;
  static constexpr const char* kName = "w4a8_few_rows";

  struct Raw {
    Piece codes;
    uint32_t factors;
  };

  ByteRows codes;
  w4a8::Stored stored;

  static CK_DEVICE uint4* table() {
    __shared__ uint4 steps[256];
    return steps;
  }

  CK_DEVICE void prepare() const {
    __shared__ float levels[16];
    stored.fill_levels<4>(levels);
    for (int byte = threadIdx.x; byte < 256; byte += blockDim.x) {
      const float s_rel = w4a8::GroupScales::from_byte(byte);
      const auto word = [&](int first) { return pack_steps(s_rel, [&](int i) { return levels[first + i]; }); };
      table()[byte] = make_uint4(word(0), word(4), word(8), word(12));
    }
    __syncthreads();
  }

  CK_DEVICE Raw load(int row, int run) const {
    return {codes.load(row, run),
            static_cast<const uint16_t*>(stored.s_rel.data)[stored.scale_index(row, 0) / 2 + run]};
  }

  // Its seven low bits are all set.
  CK_DEVICE bool has_nan(const Raw& raw) const { return ((raw.factors & 0x7f7fu) + 0x0101u) & 0x8080u; }

  CK_DEVICE Piece decode(const Raw& raw, int piece) const {
    const uint4 steps = table()[raw.factors >> 8 * piece & 0xffu];
    Piece found;
#pragma unroll
    for (int i = 0; i < kPieceWords; ++i) {
      const uint32_t word = raw.codes.words[2 * piece + i / 2], shift = i % 2 * 16;
      const uint32_t within_half = (word & 0x77777777u) >> shift;
      const uint32_t halves = ((word >> 1 & 0x44444444u) | 0x32103210u) >> shift;
      found.words[i] = permute(permute(steps.x, steps.y, within_half), permute(steps.z, steps.w, within_half), halves);
    }
    return found;
  }

  // __byte_perm would mask the selector again.
  static CK_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
    return low;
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
  const bool is_aligned = (reinterpret_cast<uintptr_t>(stored.codes) | a.columns() / 2) % kVectorBytes == 0 &&
                          reinterpret_cast<uintptr_t>(stored.s_rel.data) % 2 == 0;
  if (stored.bits == 4 && stored.group_size == w4a8::kRun && stored.s_rel.is_fp8 && is_aligned) {
    return start(TabledWeight{{stored.codes, a.columns() / 2}, stored});
  }
  if (stored.group_size < w4a8::kRun) return start(W4A8Weight<4, 4>{stored, runs_per_group});
  if (stored.bits == 3) return start(W4A8Weight<3, 1>{stored, runs_per_group});
  if (stored.bits == 4) return start(W4A8Weight<4, 1>{stored, runs_per_group});
  if (stored.bits == 5) return start(W4A8Weight<5, 1>{stored, runs_per_group});
  start(W4A8Weight<6, 1>{stored, runs_per_group});
}

const Binding kBinding("w4a8_few_rows", w4a8_few_rows);

}  // namespace
}  // namespace ck::gemm
