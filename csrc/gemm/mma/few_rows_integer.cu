// Few rows of INT8 against a weight of INT8 or of signed nibbles.
#include "gemm/mma/few_rows.cuh"

namespace ck::gemm {
namespace {

template <bool kNibbles>
struct IntegerWeight : ByteRows {
  using Element = int8_t;
  using Sum = int32_t;
  using Raw = Piece;
  static constexpr int kPieces = kNibbles ? 2 : 1, kGainBits = kNibbles ? 4 : 0;
  static constexpr const char* kName = kNibbles ? "int4_few_rows" : "int8_few_rows";

  CK_DEVICE void prepare() const {}
  CK_DEVICE bool has_nan(const Raw&) const { return false; }

  CK_DEVICE Piece decode(const Raw& raw, int piece) const {
    Piece bytes = raw;
#pragma unroll
    for (int i = 0; i < 2 * kNibbles; ++i) {
      const uint32_t word = raw.words[2 * piece + i], even = even_nibbles_raised(word), odd = odd_nibbles_raised(word);
      bytes.words[2 * i] = __byte_perm(even, odd, 0x5140), bytes.words[2 * i + 1] = __byte_perm(even, odd, 0x7362);
    }
    return bytes;
  }
};

template <bool kNibbles>
void integer_few_rows(Call& call) {
  const Tensor a = as_few_rows(call.tensor("a").dtype_is(DType::kInt8));
  const Tensor given = call.tensor("weight").dtype_is(DType::kInt8), weight = as_operand(given);
  given.shape_is({weight.rows(), a.columns() / (kNibbles ? 2 : 1)});
  multiply_few_rows(call, a, IntegerWeight<kNibbles>{ByteRows::of(weight)}, weight.rows());
}

const Binding kBindings[] = {{"int8_few_rows", integer_few_rows<false>}, {"int4_few_rows", integer_few_rows<true>}};

}  // namespace
}  // namespace ck::gemm
