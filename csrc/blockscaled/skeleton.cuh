// The two kernels that NVFP4 and MXFP8 share: matrices with one scale byte for each run of columns.
//
// Scales lie in tiles of 128 rows by 4 runs, each ordered [row % 32][row / 32][run]. A thread takes some neighbouring
// columns of the four rows that are 32 apart, whose scales therefore share 16 bytes.
#pragma once

#include "core/divide.cuh"
#include "core/pack.cuh"
#include "core/reduce.cuh"
#include "core/view.h"

namespace ck::blockscaled {

constexpr int kTileRows = 128;
constexpr int kTileRuns = 4;
constexpr int kQuarters = 4;
constexpr int kQuarterRows = kTileRows / kQuarters;
// Divides the number of threads that any row of tiles needs, so no block is partly empty.
constexpr int kThreads = 128;

constexpr int64_t scale_count(int64_t rows, int64_t runs) {
  return round_up(rows, kTileRows) * round_up(runs, kTileRuns);
}

struct Place {
  uint32_t row;  // the first of the thread's four
  uint32_t column;
  int64_t tile_line;  // the offset of the 16 scales among which the thread's four are
};

// Covers the matrix, padded to whole tiles, with threads of kWidth columns.
template <int kRun, int kWidth>
struct Grid {
  static constexpr int kLanesPerTile = kTileRuns * kRun / kWidth;

  IndexDivisor threads_per_row;
  uint32_t tiles_per_row;
  int64_t blocks;

  Grid(int64_t rows, int64_t columns)
      : tiles_per_row(static_cast<uint32_t>(ceil_div(columns, kTileRuns * kRun))),
        blocks(ceil_div(rows, kTileRows) * kQuarterRows * tiles_per_row * kLanesPerTile / kThreads) {
    if (blocks) threads_per_row = IndexDivisor(int64_t{tiles_per_row} * kLanesPerTile);
  }

  CK_DEVICE Place place() const {
    uint32_t line = blockIdx.x * kThreads + threadIdx.x;
    const uint32_t chunk = threads_per_row.split(line);
    const uint32_t tile_row = line / kQuarterRows, row = line % kQuarterRows;
    const uint32_t tile = tile_row * tiles_per_row + chunk / kLanesPerTile;
    return {tile_row * kTileRows + row, chunk * kWidth, int64_t{tile * kQuarterRows + row} * (kQuarters * kTileRuns)};
  }
};

// Elements, or bytes of codes. Only the scalar kernels read `column_stride`.
template <class T>
struct Matrix {
  T* data;
  uint32_t rows, columns;
  int64_t row_stride, column_stride;

  explicit Matrix(const View& view)
      : data(static_cast<T*>(view.data)),
        rows(static_cast<uint32_t>(view.extent(1))),
        columns(static_cast<uint32_t>(view.extent(0))),
        row_stride(view.stride(1)),
        column_stride(view.stride(0)) {}

  CK_DEVICE bool has(uint32_t row, uint32_t column) const { return row < rows && column < columns; }

  template <bool kPacked = true>
  CK_DEVICE T* at(uint32_t row, uint32_t column) const {
    return data + row * row_stride + (kPacked ? column : column * column_stride);
  }
};

inline bool reads_vectors(const View& view, int width) {
  return view.numel() == 0 || (view.stride(0) == 1 && view.columns() % width == 0 && view.rows_aligned(width));
}

inline Plan choose_kernel(bool vectors) {
  if (vectors) return {"simt", "vector"};
  return {"simt", "scalar", "vector", "the rows are not packed and aligned"};
}

CK_DEVICE uint32_t shuffle_bits(uint32_t bits, int lane_mask) {
  return __float_as_uint(shuffle_xor(__uint_as_float(bits), lane_mask));
}

// Four lanes, kApart from each other, hold a row each of a 4 by 4 matrix of bytes. Afterwards they hold a column each.
template <int kApart>
CK_DEVICE uint32_t transpose_bytes(uint32_t bytes) {
  bytes = __byte_perm(bytes, shuffle_bits(bytes, kApart), threadIdx.x & kApart ? 0x3715 : 0x6240);
  return __byte_perm(bytes, shuffle_bits(bytes, 2 * kApart), threadIdx.x & 2 * kApart ? 0x3276 : 0x5410);
}

// The largest magnitude. NaN wins.
template <int N>
CK_DEVICE float peak_of(const Floats<N>& values) {
  float peak = magnitude(values[0]);
#pragma unroll
  for (int i = 1; i < N; ++i) {
#if CK_CUDA_ARCH >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(peak) : "f"(fabsf(values[i])));
#else
    peak = MaxMagnitude{}(peak, magnitude(values[i]));
#endif
  }
  return peak;
}

template <int kBytes>
struct Encoded {
  Pack<uint8_t, kBytes> codes;
  uint32_t scale;
};

// A Codec has kRun and kPerByte, the elements that share a scale and a byte; kQuantizeWidth; and `prepare()`, which
// runs once per thread and returns an object with `encode(values, peak of the run)` and `decode<T, N>(codes, scale)`.
template <class Codec, class T>
struct QuantizeParams {
  Grid<Codec::kRun, Codec::kQuantizeWidth> grid;
  Matrix<const T> x;
  Matrix<uint8_t> codes;
  uint8_t* scales;
  Codec codec;
};

// x is read kPiece elements at a time, and counts as zero beyond its edges.
template <class Codec, class T, int kPiece>
__global__ void __launch_bounds__(kThreads) quantize_kernel(const QuantizeParams<Codec, T> params) {
  constexpr int kWidth = Codec::kQuantizeWidth, kLanesPerRun = Codec::kRun / kWidth;
  using Piece = Pack<T, kPiece>;
  const Place place = params.grid.place();
  Piece pieces[kQuarters][kWidth / kPiece] = {};
#pragma unroll
  for (int quarter = 0; quarter < kQuarters; ++quarter) {
#pragma unroll
    for (int i = 0; i < kWidth / kPiece; ++i) {
      const uint32_t row = place.row + quarter * kQuarterRows, column = place.column + i * kPiece;
      if (params.x.has(row, column)) pieces[quarter][i] = Piece::load(params.x.template at<(kPiece > 1)>(row, column));
    }
  }

  const auto coder = params.codec.prepare();
  uint32_t scales = 0;
#pragma unroll
  for (int quarter = 0; quarter < kQuarters; ++quarter) {
    const auto values = make_floats<kWidth>([&](int i) { return pieces[quarter][i / kPiece].decode()[i % kPiece]; });
    const auto encoded = coder.encode(values, reduce_lanes(peak_of(values), kLanesPerRun, MaxMagnitude{}));
    const uint32_t row = place.row + quarter * kQuarterRows, byte = place.column / Codec::kPerByte;
    if (params.codes.has(row, byte)) encoded.codes.store(params.codes.at(row, byte));
    scales |= encoded.scale << 8 * quarter;
  }
  scales = transpose_bytes<kLanesPerRun>(scales);
  if (threadIdx.x % kLanesPerRun == 0) {
    reinterpret_cast<uint32_t*>(params.scales + place.tile_line)[threadIdx.x / kLanesPerRun % kQuarters] = scales;
  }
}

template <class Codec, class T>
class Quantize {
 public:
  Quantize(const View& x, const View& codes, const View& scales, const Codec& codec)
      : params_{{codes.rows(), codes.columns() * Codec::kPerByte},
                Matrix<const T>(x),
                Matrix<uint8_t>(codes),
                static_cast<uint8_t*>(scales.data),
                codec},
        vectors_(reads_vectors(x, kVectorWidth<T>)) {}

  Plan plan() const { return choose_kernel(vectors_); }

  void operator()(Stream stream) const {
    const auto kernel = vectors_ ? quantize_kernel<Codec, T, kVectorWidth<T>> : quantize_kernel<Codec, T, 1>;
    if (params_.grid.blocks) launch(kernel, params_.grid.blocks, dim3(kThreads), stream, params_);
  }

 private:
  QuantizeParams<Codec, T> params_;
  bool vectors_;
};

template <class Codec, class T, int kWidth>
struct DequantizeParams {
  Grid<Codec::kRun, kWidth> grid;
  Matrix<const uint8_t> codes;
  const uint8_t* scales;
  Matrix<T> out;
  Codec codec;
};

template <class Codec, class T, int kWidth>
__global__ void __launch_bounds__(kThreads) dequantize_kernel(const DequantizeParams<Codec, T, kWidth> params) {
  constexpr int kBytes = kWidth / Codec::kPerByte;
  using Codes = Pack<uint8_t, kBytes>;
  const Place place = params.grid.place();
  const uint8_t* const own_scales = params.scales + place.tile_line + place.column / Codec::kRun % kTileRuns;
  Codes codes[kQuarters] = {};
  uint32_t scales[kQuarters];
#pragma unroll
  for (int quarter = 0; quarter < kQuarters; ++quarter) {
    const uint32_t row = place.row + quarter * kQuarterRows, byte = place.column / Codec::kPerByte;
    if (params.codes.has(row, byte)) codes[quarter] = Codes::load(params.codes.template at<(kBytes > 1)>(row, byte));
    scales[quarter] = own_scales[quarter * kTileRuns];
  }

  const auto coder = params.codec.prepare();
#pragma unroll
  for (int quarter = 0; quarter < kQuarters; ++quarter) {
    const uint32_t row = place.row + quarter * kQuarterRows;
    const auto values = coder.template decode<T, kWidth>(codes[quarter], scales[quarter]);
    if (params.out.has(row, place.column)) store_floats(params.out.at(row, place.column), values);
  }
}

template <class Codec, class T>
class Dequantize {
 public:
  Dequantize(const View& codes, const View& scales, const View& out, const Codec& codec)
      : codes_(codes), scales_(static_cast<const uint8_t*>(scales.data)), out_(out), codec_(codec) {}

  Plan plan() const { return choose_kernel(vectors()); }

  void operator()(Stream stream) const { vectors() ? start<kVectorWidth<T>>(stream) : start<Codec::kPerByte>(stream); }

 private:
  bool vectors() const { return reads_vectors(codes_, kVectorWidth<T> / Codec::kPerByte); }

  template <int kWidth>
  void start(Stream stream) const {
    const DequantizeParams<Codec, T, kWidth> params{
        {out_.rows(), out_.columns()}, Matrix<const uint8_t>(codes_), scales_, Matrix<T>(out_), codec_};
    if (params.grid.blocks)
      launch(dequantize_kernel<Codec, T, kWidth>, params.grid.blocks, dim3(kThreads), stream, params);
  }

  const View& codes_;
  const uint8_t* scales_;
  const View& out_;
  Codec codec_;
};

}  // namespace ck::blockscaled
