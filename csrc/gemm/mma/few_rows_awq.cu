// Few rows of 16-bit floats against an AWQ weight, decoded in registers to the bits that int4/decode.cuh gives.
// bfloat16 needs sm_80 or later.
#include "core/divide.cuh"
#include "core/rounding.cuh"
#include "gemm/mma/few_rows.cuh"

namespace ck::gemm {
namespace {

constexpr int kRunColumns = 32;

// Arithmetic on two values in one word. A nibble set into kPower reads as that much more.
template <class T>
struct Pairs;

template <>
struct Pairs<Float16> {
  static constexpr uint32_t kOne = 0x3c003c00u, kPower = 0x64006400u;

  static CK_DEVICE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
};

template <>
struct Pairs<BFloat16> {
  static constexpr uint32_t kOne = 0x3f803f80u, kPower = 0x43004300u;

  static CK_DEVICE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
#if CK_CUDA_ARCH >= 800
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
#else
    __trap();
#endif
    return a;
  }
};

template <class T>
struct AwqWeight {
  using Element = T;
  using Sum = float;
  static constexpr int kPieces = kRunColumns / 8, kGainBits = 0;
  static constexpr const char* kName = "awq_few_rows";

  struct Raw {
    Piece codes;
    uint32_t scale, zero;
  };

  ByteRows codes;
  const uint16_t *scales, *zeros;
  int64_t rows;
  IndexDivisor runs_per_group;

  CK_DEVICE void prepare() const {}
  CK_DEVICE bool has_nan(const Raw&) const { return false; }

  CK_DEVICE Raw load(int row, int run) const {
    uint32_t group = run;
    runs_per_group.split(group);
    return {codes.load(row, run), scales[group * rows + row], zeros[group * rows + row]};
  }

  CK_DEVICE Piece decode(const Raw& raw, int piece) const {
    constexpr uint32_t kBoth = 0x00010001u, kSigns = 0x80008000u, kMinusMiddle = kSigns | Pairs<T>::kPower | 8 * kBoth;
    const uint32_t word = raw.codes.words[piece];
    const float scale = Format<T>::decode(raw.scale).x, zero = Format<T>::decode(raw.zero).x;
    // bfloat16 has the range of float32, so there a detour through that would save nothing.
    const bool may_overflow = std::is_same_v<T, Float16> && 16.0f * fabsf(scale) + fabsf(zero) > Format<T>::kMax;
    Piece levels, weights;
#pragma unroll
    for (int i = 0; i < kPieceWords; ++i) {
      const uint32_t nibbles = set_into_power(__byte_perm(word, word >> 4, 0x0400 + 0x0101 * i));
      levels.words[i] = Pairs<T>::multiply_add(nibbles, Pairs<T>::kOne, kMinusMiddle);
      const uint32_t product = Pairs<T>::multiply_add(levels.words[i], raw.scale * kBoth, kSigns);
      weights.words[i] = Pairs<T>::multiply_add(product, Pairs<T>::kOne, raw.zero * kBoth);
    }
    return may_overflow ? scale_without_overflow(levels, scale, zero) : weights;
  }

  // The low nibble of each half. The compiler would take two instructions for two constants.
  static CK_DEVICE uint32_t set_into_power(uint32_t halves) {
    asm("lop3.b32 %0, %0, 0x000f000f, %1, 0xea;" : "+r"(halves) : "r"(Pairs<T>::kPower));
    return halves;
  }

  // Rolled by moving the words along, since it is all but never run.
  static CK_DEVICE Piece scale_without_overflow(Piece piece, float scale, float zero) {
#pragma unroll 1
    for (int turn = 0; turn < kPieceWords; ++turn) {
      const float2 levels = Format<T>::decode(piece.words[0]);
      const auto products =
          round_in_range<T>(Floats<2>{unfused_product(levels.x, scale), unfused_product(levels.y, scale)}, FLT_MAX);
      const auto values = saturate<T>(Floats<2>{products[0] + zero, products[1] + zero}, FLT_MAX);
      piece = {{piece.words[1], piece.words[2], piece.words[3], Format<T>::encode(values[0], values[1])}};
    }
    return piece;
  }
};

void awq_few_rows(Call& call) {
  const Tensor a = as_few_rows(call.tensor("a").dtype_in({DType::kFloat16, DType::kBFloat16}));
  const Tensor given = call.tensor("weight").dtype_is(DType::kInt8), weight = as_operand(given);
  given.shape_is({weight.rows(), a.columns() / 2});
  const int64_t group_size = call.integer("group_size", kRunColumns, INT32_MAX);
  if (group_size % kRunColumns != 0 || a.columns() % group_size != 0) {
    throw WrongValue("group_size: must be a multiple of 32 that divides the columns");
  }
  const Tensor scales =
      call.tensor("scales").dtype_is(a.dtype).shape_is({a.columns() / group_size, weight.rows()}).packed();
  const Tensor zeros = call.tensor("zeros").dtype_is(a.dtype).shaped_like(scales).packed();
  const auto start = [&](auto element) {
    const AwqWeight<decltype(element)> awq{ByteRows::of(weight), scales.as<uint16_t>(), zeros.as<uint16_t>(),
                                           weight.rows(), IndexDivisor(group_size / kRunColumns)};
    multiply_few_rows(call, a, awq, weight.rows());
  };
  a.dtype == DType::kFloat16 ? start(Float16{}) : start(BFloat16{});
}

const Binding kBinding("awq_few_rows", awq_few_rows);

}  // namespace
}  // namespace ck::gemm
