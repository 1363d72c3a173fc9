// Few rows of INT8 against a weight of INT8 or of signed nibbles.
#include "gemm/mma/few_rows.cuh"

namespace ck::gemm {
namespace {

template <bool kNibbles>
struct IntegerWeight : ByteRows {
  using Element = int8_t;
  using Sum = int32_t;
  using Raw = Pack<uint32_t, 4>;
  static constexpr int kWords = kNibbles ? 8 : 4, kGainBits = kNibbles ? 4 : 0;
  static constexpr const char* kName = kNibbles ? "int4_few_rows" : "int8_few_rows";

  CK_DEVICE void prepare() const {}

  CK_DEVICE bool decode(const Raw& raw, uint32_t (&words)[kWords]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kNibbles) {
        const uint32_t even = even_nibbles_raised(raw.words[i]), odd = odd_nibbles_raised(raw.words[i]);
        words[2 * i] = __byte_perm(even, odd, 0x5140), words[2 * i + 1] = __byte_perm(even, odd, 0x7362);
      } else {
        words[i] = raw.words[i];
      }
    }
    return false;
  }
};

template <bool kNibbles>
void integer_few_rows(Call& call) {
  const Tensor a = as_few_rows(call.tensor("a").dtype_is(DType::kInt8));
  const Tensor given = call.tensor("weight").dtype_is(DType::kInt8), weight = as_operand(given);
  given.shape_is({weight.rows(), a.columns() / (kNibbles ? 2 : 1)});
  multiply_few_rows(call, a, IntegerWeight<kNibbles>{ByteRows(weight)}, weight.rows());
}

const Binding kBindings[] = {{"int8_few_rows", integer_few_rows<false>}, {"int4_few_rows", integer_few_rows<true>}};

}  // namespace
}  // namespace ck::gemm
