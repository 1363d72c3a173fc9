// Decoding of INT8 codes and signed nibbles: plain or rotated, of all rows or of chosen ones.
#pragma once

#include "integer/tile.cuh"

namespace ck::integer {

// The tiled order of a weight is [N/256][K/64][256][64].
constexpr int kTiledRows = 256, kTiledColumns = 64;
static_assert(kTiledColumns == kRunGap);

struct DecodeParams {
  TileGrid grid;  // of the result
  bool vector;
  bool nibbles;
  const int8_t* codes;
  int64_t row_stride;
  void* out;
  int group_size = 1;
  bool tiled = false;
  const float* scales = nullptr;
  bool scale_per_row = false;
  const void* indices = nullptr;
  bool wide_indices = false;
  int64_t stored_rows = 0;
};

// With its sign flipped and set into the mantissa of 2^23, a field becomes a float without a conversion instruction.
template <int kBits, int N>
CK_DEVICE Values signed_fields(const Runs<int8_t, N>& runs) {
  return make_floats<kValues>([&](int i) {
    constexpr uint32_t kSign = 1u << (kBits - 1), kTwoTo23 = 0x4b000000u;
    const int bit = i % kRun * kBits;
    const uint32_t word = runs.packs[i / kRun].words[bit / 32];
    const uint32_t bits = kBits == 8 ? __byte_perm(word ^ 0x80808080u, kTwoTo23, 0x7440 + bit % 32 / 8)
                                     : (word >> bit % 32 & 0xfu) ^ (kTwoTo23 | kSign);
    return __uint_as_float(bits) - (0x1p23f + kSign);
  });
}

CK_DEVICE Values load_codes(const DecodeParams& params, int64_t row, const Place& place) {
  if (params.nibbles) {
    const int8_t* const first = params.codes + row * params.row_stride + place.column / 2;
    return signed_fields<4>(Nibbles::load(first, place.left, params.vector));
  }
  int64_t offset = row * params.row_stride + place.column;
  if (params.tiled) {
    const int64_t row_in_tile = row & (kTiledRows - 1);
    const int column_in_tile = place.column % kTiledColumns;
    offset = (row - row_in_tile) * params.grid.columns + int64_t{place.column - column_in_tile} * kTiledRows +
             row_in_tile * kTiledColumns + column_in_tile;
  }
  const int gap = params.tiled ? kTiledRows * kTiledColumns : kRunGap;
  return signed_fields<8>(Runs<int8_t>::load(params.codes + offset, place.left, params.vector, gap));
}

// To int8, the codes are only widened. To floats, a product with a finite scale saturates, and a row whose index is out
// of range is NaN.
template <class Out>
__global__ void __launch_bounds__(kThreads) decode_kernel(const DecodeParams params) {
  const Place place = params.grid.place();
  int64_t row = place.row;
  bool exists = true;
  if (params.indices) {
    row = params.wide_indices ? static_cast<const int64_t*>(params.indices)[row]
                              : static_cast<const int32_t*>(params.indices)[row];
    exists = row >= 0 && row < params.stored_rows;
    if (!exists) row = 0;
  }
  constexpr bool kScaled = !std::is_same_v<Out, int8_t>;
  const float scale = kScaled ? params.scales[params.scale_per_row ? row : 0] : 1.0f;
  Values x = load_codes(params, row, place);
  if constexpr (kScaled) {
    constexpr float kLimit = Format<Out>::kMax;
    rotate_unscaled<kValues, kRun>(x, params.group_size);
    const float step = exists ? scale * rotation_factor(params.group_size) : __uint_as_float(0x7fffffffu);
    x = make_floats<kValues>([&](int i) { return x[i] * step; });
    if (fabsf(step) * (128.0f * params.group_size) > kLimit && fabsf(step) <= FLT_MAX) {
      x = make_floats<kValues>([&](int i) { return fminf(fmaxf(x[i], -kLimit), kLimit); });
    }
  }
  Out* const target = static_cast<Out*>(params.out) + int64_t{place.row} * params.grid.columns + place.column;
  const auto encode = [&](int run) { return Pack<Out, kRun>::encode(run_of(x, run)); };
  Runs<Out>::make(encode).store(target, place.left, params.vector);
}

}  // namespace ck::integer
