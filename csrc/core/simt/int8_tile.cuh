// A warp's INT8 matmul of M = N = K = 16, on any card: by WMMA on RDNA3 and RDNA4, and by dp4a elsewhere.
//
// Either way, a lane's accumulator is column `tile_column()` of the 8 rows from `tile_row()` on.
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

// RDNA3 and RDNA4 have sudot4 in place of sdot4.
#if defined(__AMDGCN__)
#if __has_builtin(__builtin_amdgcn_sudot4)
#define CK_AMD_SDOT4(a, b, acc) __builtin_amdgcn_sudot4(true, a, true, b, acc, false)
#elif __has_builtin(__builtin_amdgcn_sdot4)
#define CK_AMD_SDOT4(a, b, acc) __builtin_amdgcn_sdot4(a, b, acc, false)
#endif
#endif

namespace ck {

constexpr int kTileSize = 16, kTileAcc = 8;

CK_DEVICE int tile_column() { return threadIdx.x % kTileSize; }
CK_DEVICE int tile_row() { return threadIdx.x % kWarpSize / kTileSize * kTileAcc; }

// Byte is int8_t or uint8_t.
template <class Byte>
CK_DEVICE int32_t dp4a(uint32_t a, uint32_t b, int32_t acc) {
#if !defined(CK_HIP)
  using Word = std::conditional_t<std::is_signed_v<Byte>, int32_t, uint32_t>;
  return __dp4a(static_cast<Word>(a), static_cast<Word>(b), static_cast<Word>(acc));
#elif defined(CK_AMD_SDOT4)
  return std::is_signed_v<Byte> ? CK_AMD_SDOT4(a, b, acc) : __builtin_amdgcn_udot4(a, b, acc, false);
#else
#pragma unroll
  for (int bit = 0; bit < 32; bit += 8) acc += static_cast<Byte>(a >> bit) * static_cast<Byte>(b >> bit);
  return acc;
#endif
}

// A lane's fragment of one row or column. On RDNA4 the halves of a warp split K.
struct TileFragment {
  Pack<uint8_t, CK_WMMA == 12 ? 8 : 16> bytes;

  // From 16 aligned bytes.
  static CK_DEVICE TileFragment load(const uint8_t* bytes_ptr) {
    return {decltype(bytes)::load(bytes_ptr + (CK_WMMA == 12 ? tile_row() : 0))};
  }

  // A B fragment whose K is the M of another matmul: each lane gives the 8 bytes from `tile_row()` on.
  static CK_DEVICE TileFragment from_halves(uint32_t first, uint32_t second) {
#if CK_WMMA == 12
    return {{{first, second}}};
#else
    const uint32_t third = shuffle_xor_u32(first, kTileSize), fourth = shuffle_xor_u32(second, kTileSize);
    const bool is_upper = tile_row() > 0;
    return {
        {{is_upper ? third : first, is_upper ? fourth : second, is_upper ? first : third, is_upper ? second : fourth}}};
#endif
  }
};

// The A operand.
class TileOperandA {
 public:
  // `row_address(row)` points to a row's 16 aligned bytes.
  template <class Address>
  CK_DEVICE explicit TileOperandA(Address row_address) {
#if CK_WMMA == 11
    // RDNA3 gives the halves of a warp the even and the odd rows.
    fragments_[0] = TileFragment::load(row_address(tile_column() % 2 * kTileAcc + tile_column() / 2));
#elif CK_WMMA == 12
    fragments_[0] = TileFragment::load(row_address(tile_column()));
#else
#pragma unroll
    for (int i = 0; i < kTileAcc; ++i) fragments_[i] = TileFragment::load(row_address(tile_row() + i));
#endif
  }

  // `column` is the lane's B fragment.
  template <class Byte>
  CK_DEVICE void mma(Byte, int32_t (&acc)[kTileAcc], const TileFragment& column) const {
#if CK_WMMA
    typedef int32_t FragmentVector __attribute__((vector_size(sizeof(TileFragment))));
    typedef int32_t AccVector __attribute__((vector_size(sizeof(acc))));
    constexpr bool kSigned = std::is_signed_v<Byte>;
    const auto a = __builtin_bit_cast(FragmentVector, fragments_[0]), b = __builtin_bit_cast(FragmentVector, column);
    AccVector acc_vector = {acc[0], acc[1], acc[2], acc[3], acc[4], acc[5], acc[6], acc[7]};
#if CK_WMMA == 11
    acc_vector = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(kSigned, a, kSigned, b, acc_vector, false);
#else
    acc_vector = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(kSigned, a, kSigned, b, acc_vector, false);
#endif
#pragma unroll
    for (int i = 0; i < kTileAcc; ++i) acc[i] = acc_vector[i];
#else
#pragma unroll
    for (int i = 0; i < 4 * kTileAcc; ++i)
      acc[i / 4] = dp4a<Byte>(fragments_[i / 4].bytes.words[i % 4], column.bytes.words[i % 4], acc[i / 4]);
#endif
  }

 private:
  TileFragment fragments_[CK_WMMA ? 1 : kTileAcc];
};

}  // namespace ck
