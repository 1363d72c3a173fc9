// Checks that the bindings of the integer formats share.
#pragma once

#include "binding/call.h"
#include "integer/tile.cuh"

namespace ck::integer {

// Rows may be any distance apart, but each is contiguous.
inline Tensor read_matrix(Call& call, const char* name) {
  const Tensor matrix = call.tensor(name);
  matrix.require(matrix.rank == 2, "rank must be 2").has_rows();
  matrix.require(TileGrid::count(matrix) <= INT32_MAX, "must have fewer than 2^31 tiles of 256 columns");
  return matrix.require(matrix.numel() == 0 || matrix.columns() == 1 || matrix.stride(0) == 1,
                        "the last axis must be contiguous");
}

// One for each row, or one for all.
inline Tensor read_scales(Call& call, int64_t rows) {
  const Tensor scales = call.tensor("scales").dtype_is(DType::kFloat32).packed();
  return scales.numel() == 1 ? scales : scales.numel_is(rows);
}

// 1 means no rotation.
inline int read_group_size(Call& call, int64_t columns) {
  const int64_t size = call.integer("group_size", 1, kMaxGroup);
  if (size != next_power_of_two(size) || ceil_log2(size) % 2 != 0 || columns % size != 0) {
    throw WrongValue("group_size: must be a power of 4 that divides the columns");
  }
  return static_cast<int>(size);
}

}  // namespace ck::integer
