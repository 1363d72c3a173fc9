// What a warp's 16 x 16 matmuls have in common, be they by WMMA on RDNA3 and RDNA4 or by dot products elsewhere.
//
// A lane's accumulator is column `tile_column()` of the 8 rows from `tile_row()` on.
#pragma once

#include "core/pack.cuh"
#include "platform/warp.cuh"

#if defined(__gfx1200__) || defined(__gfx1201__)
#define CK_WMMA 12
#elif defined(__GFX11__)
#define CK_WMMA 11
#else
#define CK_WMMA 0
#endif

namespace ck {

constexpr int kTileSize = 16, kTileAcc = 8;

CK_DEVICE int tile_column() { return threadIdx.x % kTileSize; }
CK_DEVICE int tile_row() { return threadIdx.x % kWarpSize / kTileSize * kTileAcc; }

// The row of A that a lane gives to WMMA. RDNA3 gives the halves of a warp the even and the odd rows of the result.
CK_DEVICE int wmma_row() { return CK_WMMA == 11 ? tile_column() % 2 * kTileAcc + tile_column() / 2 : tile_column(); }

// A lane's fragment of one row or column of 16 T. On RDNA4 the halves of a warp split K.
template <class T>
struct Fragment16 {
  using Half = Pack<T, kTileAcc>;

  Pack<T, CK_WMMA == 12 ? kTileAcc : kTileSize> pack;

  // From an address that is a multiple of 16.
  static CK_DEVICE Fragment16 load(const T* first) {
    return {decltype(pack)::load(first + (CK_WMMA == 12 ? tile_row() : 0))};
  }

  // A B fragment whose K is the M of another matmul: each lane gives the 8 elements from `tile_row()` on.
  static CK_DEVICE Fragment16 from_halves(const Half& own) {
#if CK_WMMA == 12
    return {own};
#else
    Fragment16 whole;
    const bool is_upper = tile_row() > 0;
#pragma unroll
    for (int i = 0; i < Half::kWords; ++i) {
      const uint32_t other = shuffle_xor_u32(own.words[i], kTileSize);
      whole.pack.words[i] = is_upper ? other : own.words[i];
      whole.pack.words[Half::kWords + i] = is_upper ? own.words[i] : other;
    }
    return whole;
#endif
  }
};

}  // namespace ck
