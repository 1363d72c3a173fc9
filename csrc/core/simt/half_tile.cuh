// A warp's matmul of M = N = K = 16 in float16 or bfloat16, into float32. Only RDNA3 and RDNA4 have it.
#pragma once

#include "core/simt/tile.cuh"

#if CK_WMMA
namespace ck {

using HalfFragment = Fragment16<uint16_t>;
typedef float FloatTile __attribute__((vector_size(4 * kTileAcc)));

// `a` is the lane's fragment of row `wmma_row()`, and `b` that of column `tile_column()`.
template <class T>
CK_DEVICE FloatTile wmma(const HalfFragment& a, const HalfFragment& b, FloatTile acc) {
  constexpr bool kIsFloat16 = std::is_same_v<T, Float16>;
  typedef _Float16 Float16Vector __attribute__((vector_size(sizeof(HalfFragment))));
  typedef int16_t BFloat16Vector __attribute__((vector_size(sizeof(HalfFragment))));
  using Vector = std::conditional_t<kIsFloat16, Float16Vector, BFloat16Vector>;
  const auto rows = __builtin_bit_cast(Vector, a), columns = __builtin_bit_cast(Vector, b);
#if CK_WMMA == 11
  if constexpr (kIsFloat16)
    return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(rows, columns, acc);
  else
    return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(rows, columns, acc);
#else
  if constexpr (kIsFloat16)
    return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(rows, columns, acc);
  else
    return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(rows, columns, acc);
#endif
}

}  // namespace ck
#endif
