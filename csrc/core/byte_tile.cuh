// A warp's product of 16 rows by 16 columns over 16 bytes of depth, on any card: by WMMA on RDNA3 and RDNA4, and by dot
// products of 4 bytes elsewhere.
//
// Whatever computes them, a lane's sums are those of column `tile_column()` and the 8 rows from `tile_row()` on.
#pragma once

#include "core/pack.cuh"
#include "platform/lanes.cuh"

#if defined(__gfx1200__) || defined(__gfx1201__)
#define CK_WMMA 12
#elif defined(__GFX11__)
#define CK_WMMA 11
#else
#define CK_WMMA 0
#endif

#define CK_HAS_AMD_DOT 0
#if defined(__AMDGCN__)
#if __has_builtin(__builtin_amdgcn_sdot4) && __has_builtin(__builtin_amdgcn_udot4)
#undef CK_HAS_AMD_DOT
#define CK_HAS_AMD_DOT 1
#endif
#endif

namespace ck {

constexpr int kTileSize = 16, kTileSums = 8;

CK_DEVICE int tile_column() { return threadIdx.x % kTileSize; }
CK_DEVICE int tile_row() { return threadIdx.x % kWarp / kTileSize * kTileSums; }

// Byte is int8_t or uint8_t.
template <class Byte>
CK_DEVICE int32_t add_dot_product(uint32_t a, uint32_t b, int32_t sum) {
#if !defined(CK_HIP)
  using Word = std::conditional_t<std::is_signed_v<Byte>, int32_t, uint32_t>;
  return __dp4a(static_cast<Word>(a), static_cast<Word>(b), static_cast<Word>(sum));
#elif CK_HAS_AMD_DOT
  return std::is_signed_v<Byte> ? __builtin_amdgcn_sdot4(a, b, sum, false) : __builtin_amdgcn_udot4(a, b, sum, false);
#else
#pragma unroll
  for (int bit = 0; bit < 32; bit += 8) sum += static_cast<Byte>(a >> bit) * static_cast<Byte>(b >> bit);
  return sum;
#endif
}

// What a lane has of one row or column. On RDNA4 the halves of a warp share out the depth.
struct TileRun {
  Pack<uint8_t, CK_WMMA == 12 ? 8 : 16> bytes;

  // From 16 aligned bytes.
  static CK_DEVICE TileRun load(const uint8_t* run) {
    return {decltype(bytes)::load(run + (CK_WMMA == 12 ? tile_row() : 0))};
  }

  // A column whose depth is the rows of another product: each lane gives the 8 bytes from `tile_row()` on.
  static CK_DEVICE TileRun from_halves(uint32_t first, uint32_t second) {
#if CK_WMMA == 12
    return {{{first, second}}};
#else
    const uint32_t third = shuffle_word(first, kTileSize), fourth = shuffle_word(second, kTileSize);
    const bool is_upper = tile_row() > 0;
    return {
        {{is_upper ? third : first, is_upper ? fourth : second, is_upper ? first : third, is_upper ? second : fourth}}};
#endif
  }
};

// The left operand.
class TileRows {
 public:
  // `run_of(row)` is the address of a row's 16 aligned bytes.
  template <class Address>
  CK_DEVICE explicit TileRows(Address run_of) {
#if CK_WMMA == 11
    // RDNA3 gives the halves of a warp the even and the odd rows.
    runs_[0] = TileRun::load(run_of(tile_column() % 2 * kTileSums + tile_column() / 2));
#elif CK_WMMA == 12
    runs_[0] = TileRun::load(run_of(tile_column()));
#else
#pragma unroll
    for (int i = 0; i < kTileSums; ++i) runs_[i] = TileRun::load(run_of(tile_row() + i));
#endif
  }

  // `column` is the lane's own.
  template <class Byte>
  CK_DEVICE void multiply_add(Byte, int32_t (&sums)[kTileSums], const TileRun& column) const {
#if CK_WMMA
    typedef int32_t Run __attribute__((vector_size(sizeof(TileRun))));
    typedef int32_t Sums __attribute__((vector_size(sizeof(sums))));
    constexpr bool kSigned = std::is_signed_v<Byte>;
    const auto a = __builtin_bit_cast(Run, runs_[0]), b = __builtin_bit_cast(Run, column);
    Sums all = {sums[0], sums[1], sums[2], sums[3], sums[4], sums[5], sums[6], sums[7]};
#if CK_WMMA == 11
    all = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(kSigned, a, kSigned, b, all, false);
#else
    all = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(kSigned, a, kSigned, b, all, false);
#endif
#pragma unroll
    for (int i = 0; i < kTileSums; ++i) sums[i] = all[i];
#else
#pragma unroll
    for (int i = 0; i < 4 * kTileSums; ++i)
      sums[i / 4] = add_dot_product<Byte>(runs_[i / 4].bytes.words[i % 4], column.bytes.words[i % 4], sums[i / 4]);
#endif
  }

 private:
  TileRun runs_[CK_WMMA ? 1 : kTileSums];
};

}  // namespace ck
