// The two kernels that NVFP4 and MXFP8 share: matrices with one scale byte for each block of columns.
//
// The scales are swizzled: tiles of 128 rows by 4 blocks, each ordered [row % 32][row / 32][block]. A thread takes some
// adjacent columns of the four rows that are 32 apart, whose scales therefore share 16 bytes.
#pragma once

#include "core/divide.cuh"
#include "core/pack.cuh"
#include "core/quantize.cuh"
#include "core/reduce.cuh"
#include "core/view.h"

namespace ck::block_scaled {

constexpr int kTileRows = 128;
constexpr int kTileBlocks = 4;
constexpr int kQuarters = 4;
constexpr int kQuarterRows = kTileRows / kQuarters;
// Divides the number of threads that any row of tiles needs, so no thread block is partly empty.
constexpr int kThreads = 128;

constexpr int64_t scale_count(int64_t rows, int64_t blocks) {
  return round_up(rows, kTileRows) * round_up(blocks, kTileBlocks);
}

struct Coord {
  uint32_t row;  // the first of the thread's four
  uint32_t column;
  int64_t scale_offset;  // the offset of the 16 scales among which the thread's four are
};

// Covers the matrix, padded to whole tiles, with threads of kWidth columns.
template <int kBlockSize, int kWidth>
struct Grid {
  static constexpr int kLanesPerTile = kTileBlocks * kBlockSize / kWidth;

  FastDivmod threads_per_row;
  uint32_t tiles_per_row;
  int64_t blocks;

  Grid(int64_t rows, int64_t columns)
      : tiles_per_row(static_cast<uint32_t>(ceil_div(columns, kTileBlocks * kBlockSize))),
        blocks(ceil_div(rows, kTileRows) * kQuarterRows * tiles_per_row * kLanesPerTile / kThreads) {
    if (blocks) threads_per_row = FastDivmod(int64_t{tiles_per_row} * kLanesPerTile);
  }

  CK_DEVICE Coord coord() const {
    uint32_t line = blockIdx.x * kThreads + threadIdx.x;
    const uint32_t chunk = threads_per_row.divmod(line);
    const uint32_t tile_row = line / kQuarterRows, row = line % kQuarterRows;
    const uint32_t tile = tile_row * tiles_per_row + chunk / kLanesPerTile;
    return {tile_row * kTileRows + row, chunk * kWidth, int64_t{tile * kQuarterRows + row} * (kQuarters * kTileBlocks)};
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

  template <bool kContiguous = true>
  CK_DEVICE T* at(uint32_t row, uint32_t column) const {
    return data + row * row_stride + (kContiguous ? column : column * column_stride);
  }
};

inline bool reads_vectors(const View& view, int width) {
  return view.numel() == 0 || (view.stride(0) == 1 && view.columns() % width == 0 && view.rows_aligned(width));
}

inline Plan choose_kernel(bool vectors) {
  if (vectors) return {"simt", "vector"};
  return {"simt", "scalar", "vector", "the rows are not contiguous and aligned"};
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

// Propagates NaN.
template <int N>
CK_DEVICE float amax_of(const Floats<N>& values) {
  float amax = magnitude(values[0]);
#pragma unroll
  for (int i = 1; i < N; ++i) {
#if CK_CUDA_ARCH >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(amax) : "f"(fabsf(values[i])));
#else
    amax = AbsMax{}(amax, magnitude(values[i]));
#endif
  }
  return amax;
}

template <int kBytes>
struct Quantized {
  Pack<uint8_t, kBytes> codes;
  uint32_t scale;
};

struct Nearest {
  CK_DEVICE Nearest at(const Coord&, int) const { return {}; }
};

// Rounds the elements of a row from `column` on to whole numbers.
struct StochasticRun {
  RowNoise noise;
  uint32_t column;

  CK_DEVICE float round(float value, int index) const {
    return round_stochastic(Floats<1>{value}, noise, column + index)[0];
  }
};

struct Stochastic {
  uint32_t noise_key;

  CK_DEVICE StochasticRun at(const Coord& coord, int quarter) const {
    return {RowNoise(noise_key, coord.row + quarter * kQuarterRows), coord.column};
  }
};

// A QuantFormat has kBlockSize and kPerByte, the elements that share a scale and a byte; kQuantizeWidth; and
// `prepare()`, which runs once per thread and returns an object with `quantize(values, the block's amax, rounding)` and
// `dequantize<T, N>(codes, scale)`.
template <class QuantFormat, class T, class Rounding>
struct QuantizeParams {
  Grid<QuantFormat::kBlockSize, QuantFormat::kQuantizeWidth> grid;
  Matrix<const T> x;
  Matrix<uint8_t> codes;
  uint8_t* scales;
  QuantFormat format;
  Rounding rounding;
};

// x is read kVec elements at a time, and counts as zero out of bounds.
template <class QuantFormat, class T, class Rounding, int kVec>
__global__ void __launch_bounds__(kThreads) quantize_kernel(const QuantizeParams<QuantFormat, T, Rounding> params) {
  constexpr int kWidth = QuantFormat::kQuantizeWidth, kLanesPerBlock = QuantFormat::kBlockSize / kWidth;
  using Vec = Pack<T, kVec>;
  const Coord coord = params.grid.coord();
  Vec vecs[kQuarters][kWidth / kVec] = {};
#pragma unroll
  for (int quarter = 0; quarter < kQuarters; ++quarter) {
#pragma unroll
    for (int i = 0; i < kWidth / kVec; ++i) {
      const uint32_t row = coord.row + quarter * kQuarterRows, column = coord.column + i * kVec;
      if (params.x.has(row, column)) vecs[quarter][i] = Vec::load(params.x.template at<(kVec > 1)>(row, column));
    }
  }

  const auto quantizer = params.format.prepare();
  uint32_t scales = 0;
#pragma unroll
  for (int quarter = 0; quarter < kQuarters; ++quarter) {
    const auto values = make_floats<kWidth>([&](int i) { return vecs[quarter][i / kVec].to_floats()[i % kVec]; });
    const float amax = warp_reduce(amax_of(values), kLanesPerBlock, AbsMax{});
    const auto quantized = quantizer.quantize(values, amax, params.rounding.at(coord, quarter));
    const uint32_t row = coord.row + quarter * kQuarterRows, byte = coord.column / QuantFormat::kPerByte;
    if (params.codes.has(row, byte)) quantized.codes.store(params.codes.at(row, byte));
    scales |= quantized.scale << 8 * quarter;
  }
  scales = transpose_bytes<kLanesPerBlock>(scales);
  if (threadIdx.x % kLanesPerBlock == 0) {
    reinterpret_cast<uint32_t*>(params.scales + coord.scale_offset)[threadIdx.x / kLanesPerBlock % kQuarters] = scales;
  }
}

template <class QuantFormat, class T, class Rounding>
class Quantize {
 public:
  Quantize(const View& x, const View& codes, const View& scales, const QuantFormat& format, Rounding rounding)
      : params_{{codes.rows(), codes.columns() * QuantFormat::kPerByte},
                Matrix<const T>(x),
                Matrix<uint8_t>(codes),
                static_cast<uint8_t*>(scales.data),
                format,
                rounding},
        vectors_(reads_vectors(x, kVectorWidth<T>)) {}

  Plan plan() const { return choose_kernel(vectors_); }

  void operator()(Stream stream) const {
    const auto kernel = vectors_ ? quantize_kernel<QuantFormat, T, Rounding, kVectorWidth<T>>
                                 : quantize_kernel<QuantFormat, T, Rounding, 1>;
    if (params_.grid.blocks) launch(kernel, params_.grid.blocks, dim3(kThreads), stream, params_);
  }

 private:
  QuantizeParams<QuantFormat, T, Rounding> params_;
  bool vectors_;
};

template <class QuantFormat, class T, int kWidth>
struct DequantizeParams {
  Grid<QuantFormat::kBlockSize, kWidth> grid;
  Matrix<const uint8_t> codes;
  const uint8_t* scales;
  Matrix<T> out;
  QuantFormat format;
};

template <class QuantFormat, class T, int kWidth>
__global__ void __launch_bounds__(kThreads) dequantize_kernel(const DequantizeParams<QuantFormat, T, kWidth> params) {
  constexpr int kBytes = kWidth / QuantFormat::kPerByte;
  using Codes = Pack<uint8_t, kBytes>;
  const Coord coord = params.grid.coord();
  const uint8_t* const own_scales =
      params.scales + coord.scale_offset + coord.column / QuantFormat::kBlockSize % kTileBlocks;
  Codes codes[kQuarters] = {};
  uint32_t scales[kQuarters];
#pragma unroll
  for (int quarter = 0; quarter < kQuarters; ++quarter) {
    const uint32_t row = coord.row + quarter * kQuarterRows, byte = coord.column / QuantFormat::kPerByte;
    if (params.codes.has(row, byte)) codes[quarter] = Codes::load(params.codes.template at<(kBytes > 1)>(row, byte));
    scales[quarter] = own_scales[quarter * kTileBlocks];
  }

  const auto quantizer = params.format.prepare();
#pragma unroll
  for (int quarter = 0; quarter < kQuarters; ++quarter) {
    const uint32_t row = coord.row + quarter * kQuarterRows;
    const auto values = quantizer.template dequantize<T, kWidth>(codes[quarter], scales[quarter]);
    if (params.out.has(row, coord.column)) store_floats(params.out.at(row, coord.column), values);
  }
}

template <class QuantFormat, class T>
class Dequantize {
 public:
  Dequantize(const View& codes, const View& scales, const View& out, const QuantFormat& format)
      : codes_(codes), scales_(static_cast<const uint8_t*>(scales.data)), out_(out), format_(format) {}

  Plan plan() const { return choose_kernel(vectors()); }

  void operator()(Stream stream) const {
    vectors() ? start<kVectorWidth<T>>(stream) : start<QuantFormat::kPerByte>(stream);
  }

 private:
  bool vectors() const { return reads_vectors(codes_, kVectorWidth<T> / QuantFormat::kPerByte); }

  template <int kWidth>
  void start(Stream stream) const {
    const DequantizeParams<QuantFormat, T, kWidth> params{
        {out_.rows(), out_.columns()}, Matrix<const uint8_t>(codes_), scales_, Matrix<T>(out_), format_};
    if (params.grid.blocks)
      launch(dequantize_kernel<QuantFormat, T, kWidth>, params.grid.blocks, dim3(kThreads), stream, params);
  }

  const View& codes_;
  const uint8_t* scales_;
  const View& out_;
  QuantFormat format_;
};

}  // namespace ck::block_scaled
