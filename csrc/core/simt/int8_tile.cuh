// A warp's integer matmul of M = N = 16 and 16 bytes of K, on any card. The bytes are INT8, or pairs of INT4.
#pragma once

#include "core/simt/tile.cuh"

// RDNA3 and RDNA4 have sudot4 in place of sdot4.
#if defined(__AMDGCN__)
#if __has_builtin(__builtin_amdgcn_sudot4)
#define CK_AMD_SDOT4(a, b, acc) __builtin_amdgcn_sudot4(true, a, true, b, acc, false)
#elif __has_builtin(__builtin_amdgcn_sdot4)
#define CK_AMD_SDOT4(a, b, acc) __builtin_amdgcn_sdot4(a, b, acc, false)
#endif
#if __has_builtin(__builtin_amdgcn_sdot8)
#define CK_AMD_SDOT8(a, b, acc) __builtin_amdgcn_sdot8(a, b, acc, false)
#endif
#endif

namespace ck {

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

// Of signed nibbles.
CK_DEVICE int32_t dp8a(uint32_t a, uint32_t b, int32_t acc) {
#if defined(CK_AMD_SDOT8)
  return CK_AMD_SDOT8(a, b, acc);
#else
  // As the upper half of a byte, a nibble keeps its sign and counts 16 times.
  constexpr uint32_t kUpper = 0xf0f0f0f0u;
  return acc + (dp4a<int8_t>(a & kUpper, b & kUpper, dp4a<int8_t>(a << 4 & kUpper, b << 4 & kUpper, 0)) >> 8);
#endif
}

// The element type of two INT4 in a byte. Those of A are signed.
template <bool kSignedB>
struct Nibbles {};

using TileFragment = Fragment16<uint8_t>;

// The A operand.
class TileOperandA {
 public:
  TileOperandA() = default;

  // `row_address(row)` points to a row's 16 aligned bytes.
  template <class Address>
  CK_DEVICE explicit TileOperandA(Address row_address) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      fragments_[i] = TileFragment::load(row_address(CK_WMMA ? wmma_row() : tile_row() + i));
  }

  // `column` is the lane's B fragment.
  template <class Byte>
  CK_DEVICE void mma(Byte, int32_t (&acc)[kTileAcc], const TileFragment& column) const {
    [[maybe_unused]] constexpr bool kSigned = std::is_signed_v<Byte>;
#if CK_WMMA == 11
    assign(acc, __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(kSigned, whole(fragments_[0]), kSigned, whole(column),
                                                           whole(acc), false));
#elif CK_WMMA == 12
    assign(acc, __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(kSigned, whole(fragments_[0]), kSigned, whole(column),
                                                                 whole(acc), false));
#else
#pragma unroll
    for (int i = 0; i < 4 * kTileAcc; ++i)
      acc[i / 4] = dp4a<Byte>(fragments_[i / 4].pack.words[i % 4], column.pack.words[i % 4], acc[i / 4]);
#endif
  }

  template <bool kSignedB>
  CK_DEVICE void mma(Nibbles<kSignedB>, int32_t (&acc)[kTileAcc], const TileFragment& column) const {
#if CK_WMMA == 11
    typedef int32_t HalfVector __attribute__((vector_size(8)));
    const FragmentVector a = whole(fragments_[0]), b = whole(column);
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const HalfVector a_half = {a[i], a[i + 1]}, b_half = {b[i], b[i + 1]};
      assign(acc, __builtin_amdgcn_wmma_i32_16x16x16_iu4_w32(true, a_half, kSignedB, b_half, whole(acc), false));
    }
#elif CK_WMMA == 12
    assign(acc, __builtin_amdgcn_wmma_i32_16x16x32_iu4_w32_gfx12(true, whole(fragments_[0]), kSignedB, whole(column),
                                                                 whole(acc), false));
#else
    // With its top bit flipped, an unsigned nibble reads as 8 less. The correction is the same for every column.
    constexpr uint32_t kFlip = kSignedB ? 0 : 0x88888888u;
#pragma unroll
    for (int row = 0; row < kTileAcc; ++row) {
      int32_t correction = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        acc[row] = dp8a(fragments_[row].pack.words[i], column.pack.words[i] ^ kFlip, acc[row]);
        if constexpr (!kSignedB) correction = dp8a(fragments_[row].pack.words[i], kFlip, correction);
      }
      acc[row] -= correction;
    }
#endif
  }

 private:
#if CK_WMMA
  typedef int32_t FragmentVector __attribute__((vector_size(sizeof(TileFragment))));
  typedef int32_t AccVector __attribute__((vector_size(4 * kTileAcc)));

  static CK_DEVICE FragmentVector whole(const TileFragment& fragment) {
    return __builtin_bit_cast(FragmentVector, fragment);
  }
  static CK_DEVICE AccVector whole(const int32_t (&acc)[kTileAcc]) {
    return AccVector{acc[0], acc[1], acc[2], acc[3], acc[4], acc[5], acc[6], acc[7]};
  }
  static CK_DEVICE void assign(int32_t (&acc)[kTileAcc], AccVector vector) {
#pragma unroll
    for (int i = 0; i < kTileAcc; ++i) acc[i] = vector[i];
  }
#endif
  static constexpr int kFragments = CK_WMMA ? 1 : kTileAcc;

  TileFragment fragments_[kFragments];
};

}  // namespace ck
