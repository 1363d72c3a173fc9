// The checks that the GEMM bindings share. A matrix may have any rank, if its rows are evenly spaced.
#pragma once

#include "binding/call.h"
#include "gemm/epilogue.cuh"

namespace ck::gemm {

// The largest K for which an int32 accumulator cannot overflow.
constexpr int64_t kMaxIntegerK = (1 << 17) - 16;
// These leave room to count past the edge, and to address a tile's rows in 32 bits.
constexpr int64_t kMaxExtent = INT32_MAX - (1 << 12), kMaxRowBytes = 1 << 22;

inline int64_t row_bytes(const View& matrix) { return matrix.columns() * info(matrix.dtype).bytes; }
inline int64_t stride_bytes(const View& matrix) { return matrix.strides[0] * info(matrix.dtype).bytes; }

inline Tensor as_operand(const Tensor& given) {
  const Tensor matrix = given.as_matrix();
  given.require(matrix.numel() > 0 && matrix.rows() <= kMaxExtent, "must have from 1 to 2^31 - 4097 rows, not empty");
  given.require(row_bytes(matrix) % kVectorBytes == 0 && matrix.rows_aligned(kVectorBytes),
                "rows must be made of whole, aligned vectors of 16 bytes");
  given.require(stride_bytes(matrix) >= row_bytes(matrix) && stride_bytes(matrix) <= kMaxRowBytes,
                "rows must not overlap, or be more than 4 MiB apart");
  return matrix;
}

inline void require_no_overflow(const Tensor& codes, int64_t k) {
  codes.require(k <= kMaxIntegerK, "the rows are so long that the accumulator could overflow");
}

inline ColumnVector read_column_vector(Call& call, const char* name, int64_t columns) {
  if (call.skip_none()) return {};
  const Tensor values = call.tensor(name).floats();
  if (values.numel() == 1) return {{values.data, values.dtype}, 0};
  if (values.rank > 1) values.contiguous();
  return {{values.numel_is(columns).data, values.dtype}, values.rank > 1 ? 1 : values.stride(0)};
}

// Reads row_scales, weight_scale, bias, residual, residual_scale and out. All but the last may be None.
inline Epilogue read_epilogue(Call& call, int64_t m, int64_t n, bool integer_acc) {
  Epilogue epilogue;
  epilogue.m = static_cast<int>(m), epilogue.n = static_cast<int>(n), epilogue.vec_size = 8;
  const auto describe = [&](const Tensor& given) {
    const Tensor matrix = given.as_matrix().shape_is({m, n});
    while (n % epilogue.vec_size != 0 || (epilogue.vec_size > 1 && !matrix.rows_aligned(epilogue.vec_size)))
      epilogue.vec_size /= 2;
    return FloatMatrix{{matrix.data, matrix.dtype}, matrix.strides[0]};
  };
  if (!call.skip_none()) {
    epilogue.row_scales = call.tensor("row_scales").dtype_is(DType::kFloat32).numel_is(m).contiguous().as<float>();
  }
  epilogue.weight_scale = read_column_vector(call, "weight_scale", n);
  epilogue.bias = read_column_vector(call, "bias", n);
  if (call.skip_none()) {
    if (!call.skip_none()) throw WrongValue("residual_scale: must be None without a residual");
  } else {
    epilogue.residual = describe(call.tensor("residual").floats());
    epilogue.residual_scale = read_column_vector(call, "residual_scale", n);
  }
  const Tensor out = call.tensor("out");
  const bool has_terms = epilogue.row_scales || epilogue.weight_scale.values.data || epilogue.bias.values.data ||
                         epilogue.residual.values.data;
  if (out.dtype != DType::kInt32 || !integer_acc || has_terms) out.floats();
  epilogue.out = describe(out);
  out.require(out.numel() == 0 || epilogue.out.stride >= n, "rows must not overlap");
  return epilogue;
}

// The epilogue as a kernel of its own, on the sum of `splits` int32 matrices that follow one another from `acc` on.
void launch_epilogue(const View& acc, int splits, const Epilogue& epilogue, Stream stream);

// Reads tile_m and tile_n, and calls `body` with a value of the one among `Tiles` that has them.
template <class... Tiles, class Body>
void dispatch_tile(Call& call, Body body) {
  const int64_t m = call.integer("tile_m", 1, 1024), n = call.integer("tile_n", 1, 1024);
  const bool found = ((m == Tiles::kM && n == Tiles::kN && (body(Tiles{}), true)) || ...);
  if (!found) throw WrongValue("tile_m, tile_n: this kernel has no tile of that size");
}

}  // namespace ck::gemm
