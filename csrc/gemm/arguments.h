// The checks that the bindings of the matrix products share. A matrix may have any rank, if its rows are evenly spaced.
#pragma once

#include "binding/call.h"
#include "gemm/epilogue.cuh"

namespace ck::gemm {

// The longest sum of INT8 products that int32 always holds.
constexpr int64_t kMaxIntegerTerms = (1 << 17) - 16;
// These leave room to count past the edge, and to address a tile's rows in 32 bits.
constexpr int64_t kMaxExtent = INT32_MAX - (1 << 12), kMaxRowBytes = 1 << 22;

inline int64_t row_bytes(const View& matrix) { return matrix.columns() * info(matrix.dtype).bytes; }
inline int64_t stride_bytes(const View& matrix) { return matrix.strides[0] * info(matrix.dtype).bytes; }

inline Tensor as_operand(const Tensor& given) {
  const Tensor matrix = given.as_matrix();
  given.require(matrix.numel() > 0 && matrix.rows() <= kMaxExtent, "must have from 1 to 2^31 - 4097 rows, not empty");
  given.require(row_bytes(matrix) % kVectorBytes == 0 && matrix.rows_aligned(kVectorBytes),
                "rows must be made of whole, aligned runs of 16 bytes");
  given.require(stride_bytes(matrix) >= row_bytes(matrix) && stride_bytes(matrix) <= kMaxRowBytes,
                "rows must not overlap, or be more than 4 MiB apart");
  return matrix;
}

inline void require_exact_sums(const Tensor& codes, int64_t terms) {
  codes.require(terms <= kMaxIntegerTerms, "the rows are so long that their sums could wrap");
}

inline PerColumn read_per_column(Call& call, const char* name, int64_t columns) {
  if (call.skip_none()) return {};
  const Tensor values = call.tensor(name).floats();
  if (values.numel() == 1) return {{values.data, values.dtype}, 0};
  if (values.rank > 1) values.packed();
  return {{values.numel_is(columns).data, values.dtype}, values.rank > 1 ? 1 : values.stride(0)};
}

// Reads row_scales, weight_scale, bias, residual, residual_scale and out. All but the last may be None.
inline Epilogue read_epilogue(Call& call, int64_t rows, int64_t columns, bool integer_sums) {
  Epilogue epilogue;
  epilogue.rows = static_cast<int>(rows), epilogue.columns = static_cast<int>(columns), epilogue.run = 8;
  const auto describe = [&](const Tensor& given) {
    const Tensor matrix = given.as_matrix().shape_is({rows, columns});
    while (columns % epilogue.run != 0 || (epilogue.run > 1 && !matrix.rows_aligned(epilogue.run))) epilogue.run /= 2;
    return FloatRows{{matrix.data, matrix.dtype}, matrix.strides[0]};
  };
  if (!call.skip_none()) {
    epilogue.row_scales = call.tensor("row_scales").dtype_is(DType::kFloat32).numel_is(rows).packed().as<float>();
  }
  epilogue.weight_scale = read_per_column(call, "weight_scale", columns);
  epilogue.bias = read_per_column(call, "bias", columns);
  if (call.skip_none()) {
    if (!call.skip_none()) throw WrongValue("residual_scale: must be None without a residual");
  } else {
    epilogue.residual = describe(call.tensor("residual").floats());
    epilogue.residual_scale = read_per_column(call, "residual_scale", columns);
  }
  const Tensor out = call.tensor("out");
  const bool has_terms = epilogue.row_scales || epilogue.weight_scale.values.data || epilogue.bias.values.data ||
                         epilogue.residual.values.data;
  if (out.dtype != DType::kInt32 || !integer_sums || has_terms) out.floats();
  epilogue.out = describe(out);
  out.require(out.numel() == 0 || epilogue.out.stride >= columns, "rows must not overlap");
  return epilogue;
}

// Reads the height and width of a tile, and calls `body` with a value of the one among `Tiles` that has them.
template <class... Tiles, class Body>
void with_tile(Call& call, Body body) {
  const int64_t rows = call.integer("tile_rows", 1, 1024), columns = call.integer("tile_columns", 1, 1024);
  const bool found = ((rows == Tiles::kRows && columns == Tiles::kColumns && (body(Tiles{}), true)) || ...);
  if (!found) throw WrongValue("tile_rows, tile_columns: this kernel has no tile of that size");
}

}  // namespace ck::gemm
