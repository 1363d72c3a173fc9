// Finds what a mask leaves. comfy_kitchen/ops/attention/masks.py defines which keys count.
#include <cmath>

#include "attention/arguments.h"
#include "core/pack.cuh"
#include "core/reduce.cuh"
#include "platform/warp.cuh"

namespace ck::attention {
namespace {

constexpr int kThreads = 1024, kWarps = kThreads / kWarpSize;
constexpr float kGap = 8192.0f, kAbsorbing = -0x1p40f;

// (batch, heads, rows, columns). As uint8, zero removes a key.
struct Mask {
  const void* data;
  int64_t batch_stride, head_stride, row_stride;
  int batch, heads, rows, columns;
  bool has_vectors;

  // As a bias, which is -inf past the last column.
  template <class T>
  CK_DEVICE Floats<kVec> load(int64_t row_offset, int column) const {
    const T* const source = static_cast<const T*>(data) + row_offset + column;
    const bool is_whole = has_vectors && column + kVec <= columns;
    if constexpr (std::is_same_v<T, uint8_t>) {
      if (is_whole) {
        const auto bytes = Pack<T, kVec>::load(source);
        return make_floats<kVec>([&](int i) { return bytes.words[i / 4] & 0xffu << i % 4 * 8 ? 0.0f : -INFINITY; });
      }
      return make_floats<kVec>([&](int i) { return column + i < columns && source[i] ? 0.0f : -INFINITY; });
    } else {
      if (is_whole) return load_floats<kVec>(source);
      return make_floats<kVec>([&](int i) { return column + i < columns ? load_floats<1>(source + i)[0] : -INFINITY; });
    }
  }
};

// Of a row's biases.
struct RowRange {
  float top, negated_least;

  // Every `threads`-th vector from the thread's own on, over its warp. A bool needs no range.
  template <class T>
  static CK_DEVICE RowRange of(const Mask& mask, int64_t row_offset, int thread, int threads) {
    if (std::is_same_v<T, uint8_t>) return {0.0f, 0.0f};
    RowRange own = {-INFINITY, -INFINITY};
#pragma unroll 4
    for (int column = thread * kVec; column < mask.columns; column += threads * kVec) {
      const auto bias = mask.load<T>(row_offset, column);
#pragma unroll
      for (int i = 0; i < kVec; ++i) {
        own.top = fmaxf(own.top, bias[i]);
        if (column + i < mask.columns) own.negated_least = fmaxf(own.negated_least, -bias[i]);
      }
    }
    return own.over_warp();
  }

  CK_DEVICE RowRange over_warp() const {
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    return {warp_reduce(top, kWarpSize, larger), warp_reduce(negated_least, kWarpSize, larger)};
  }

  // Such a row weighs all keys alike.
  CK_DEVICE bool is_flat() const { return top == -negated_least && top < kAbsorbing && top > -INFINITY; }

  // A bit for each key that is not masked.
  CK_DEVICE uint32_t leaves(const Floats<kVec>& bias) const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kVec; ++i) bits |= bias[i] - top < -kGap || bias[i] == -INFINITY ? 0 : 1u << i;
    return bits;
  }
};

CK_DEVICE int inclusive_warp_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int before = shuffle_up(value, distance);
    if (static_cast<int>(threadIdx.x % kWarpSize) >= distance) value += before;
  }
  return value;
}

struct CompactParams {
  Mask mask;
  int32_t* kept;  // as in attention/attended.cuh
  float* bias;    // (batch, columns), in the order of `kept`. May be null.
};

// A thread block takes the one row of an item of the batch.
template <class T>
__global__ void __launch_bounds__(kThreads, 1) compact_keys_kernel(const CompactParams params) {
  __shared__ RowRange ranges[kWarps];
  __shared__ int counts[kWarps];
  const Mask& mask = params.mask;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int64_t item = blockIdx.x, row_offset = item * mask.batch_stride;
  RowRange range = RowRange::of<T>(mask, row_offset, threadIdx.x, kThreads);
  if (!std::is_same_v<T, uint8_t>) {
    if (lane == 0) ranges[warp] = range;
    __syncthreads();
    range = ranges[lane].over_warp();
  }
  int32_t* const kept = params.kept + item * (mask.columns + 2);
  if (threadIdx.x == 0) kept[mask.columns + 1] = true;
  int count = 0;
  for (int first = 0; first < mask.columns; first += kThreads * kVec) {
    const int column = first + threadIdx.x * kVec;
    const auto bias = mask.load<T>(row_offset, column);
    const uint32_t bits = range.leaves(bias);
    const int in_warp = inclusive_warp_sum(__popc(bits));
    if (lane == kWarpSize - 1) counts[warp] = in_warp;
    __syncthreads();
    const int through_warps = inclusive_warp_sum(counts[lane]);
    int position = count + shuffle_idx(through_warps, warp) - counts[warp] + in_warp - __popc(bits);
    count += shuffle_idx(through_warps, kWarpSize - 1);
#pragma unroll
    for (int i = 0; i < kVec; ++i) {
      if (!(bits >> i & 1)) continue;
      if (params.bias) params.bias[item * mask.columns + position] = bias[i];
      if (bias[i] != 0.0f) kept[mask.columns + 1] = false;
      kept[position++] = column + i;
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) kept[mask.columns] = count;
  if (!params.bias) return;
  for (int position = count + threadIdx.x; position < mask.columns; position += kThreads)
    params.bias[item * mask.columns + position] = -INFINITY;
}

struct ScanParams {
  Mask mask;
  uint32_t* block_mask;  // (batch * heads, query blocks, words)
  uint8_t* attended;     // as in attention/attended.cuh, and zero at first. May be null.
  int query_blocks, words, gqa_group;
};

// A thread block takes a query block of one head, and the columns of one word of the block mask at a time.
template <class T>
__global__ void __launch_bounds__(kThreads, 1) scan_mask_kernel(const ScanParams params) {
  constexpr int kColumns = 32 * kBlockSize, kVectors = kColumns / kVec, kParts = kThreads / kVectors;
  constexpr int kUnroll = CK_CUDA_ARCH == 610 || CK_CUDA_ARCH == 700 ? 1 : 4;  // more would spill there
  __shared__ RowRange ranges[kBlockSize];
  __shared__ __align__(8) uint8_t left[kParts][kVectors];
  const Mask& mask = params.mask;
  const int head = blockIdx.x / params.query_blocks, first_row = blockIdx.x % params.query_blocks * kBlockSize;
  const int rows = min(kBlockSize, mask.rows - first_row), lane = threadIdx.x % kWarpSize;
  const int64_t offset =
      head / mask.heads * mask.batch_stride + head % mask.heads * mask.head_stride + first_row * mask.row_stride;
  bool is_flat = false;
  for (int row = threadIdx.x / kWarpSize; row < kBlockSize; row += kWarps) {
    const RowRange range = RowRange::of<T>(mask, offset + min(row, rows - 1) * mask.row_stride, lane, kWarpSize);
    // A flat row needs every block, but makes no key count: all are far below infinity.
    if (lane == 0) ranges[row] = range.is_flat() ? RowRange{INFINITY, 0.0f} : range;
    is_flat |= range.is_flat();
  }
  const bool has_flat_row = __syncthreads_or(is_flat);
  const int64_t first_flag = head / params.gqa_group * (int64_t{mask.columns} + 1);
  if (params.attended && has_flat_row && threadIdx.x == 0) params.attended[first_flag + mask.columns] = 1;

  for (int word = 0; word < params.words; ++word) {
    const int first = word * kColumns, vector = threadIdx.x % kVectors, part = threadIdx.x / kVectors;
    uint32_t bits = 0;
    if (const int column = first + vector * kVec; column < mask.columns) {
#pragma unroll kUnroll
      for (int row = part; row < rows; row += kParts)
        bits |= ranges[row].leaves(mask.load<T>(offset + row * mask.row_stride, column));
    }
    left[part][vector] = bits;
    __syncthreads();
    const auto of_block = [&](int block) {
      uint64_t keys = 0;
#pragma unroll
      for (int i = 0; i < kParts; ++i) keys |= reinterpret_cast<const uint64_t*>(left[i])[block];
      return keys;
    };
    for (int column = threadIdx.x; params.attended && column < kColumns; column += kThreads) {
      if (of_block(column / kBlockSize) >> column % kBlockSize & 1) params.attended[first_flag + first + column] = 1;
    }
    const uint32_t blocks = ballot(has_flat_row ? first + lane * kBlockSize < mask.columns : of_block(lane) != 0);
    if (threadIdx.x == 0) params.block_mask[int64_t{blockIdx.x} * params.words + word] = blocks;
    __syncthreads();
  }
}

// Calls `body` with the mask and one of its elements.
template <class Body>
void dispatch_mask(const Tensor& mask, Body body) {
  mask.dtype_in({DType::kUInt8, DType::kFloat32, DType::kFloat16, DType::kBFloat16});
  mask.require(mask.rank == 4 && mask.numel() > 0, "must be batch x heads x queries x keys, each at least 1");
  mask.require(std::max(mask.extent(0), mask.extent(1)) <= kMaxBlocks * kBlockSize &&
                   mask.extent(3) * mask.extent(2) <= INT32_MAX,
               "is too large");
  mask.require(mask.columns() == 1 || mask.stride(0) == 1, "the last axis must be contiguous");
  const auto size = [&](int axis) { return static_cast<int>(mask.extent(axis)); };
  const Mask read = {mask.data, mask.stride(3), mask.stride(2), mask.stride(1),         size(3),
                     size(2),   size(1),        size(0),        mask.rows_aligned(kVec)};
  if (mask.dtype == DType::kUInt8) return body(read, uint8_t{});
  dispatch_float_type(mask.dtype, [&](auto element) { body(read, element); });
}

void compact_keys(Call& call) {
  const Tensor given = call.tensor("mask");
  dispatch_mask(given, [&](const Mask& mask, auto element) {
    given.require(mask.heads == 1 && mask.rows == 1, "must be the same for all heads and queries");
    int32_t* const kept = read_contiguous(call, "kept", DType::kInt32, {mask.batch, mask.columns + 2}).as<int32_t>();
    float* const bias = call.skip_none() ? nullptr : read_floats(call, "bias", {mask.batch, 1, 1, mask.columns});
    call.run(Launch<CompactParams>{
        {"simt", "compact_keys"}, compact_keys_kernel<decltype(element)>, mask.batch, kThreads, {mask, kept, bias}});
  });
}

void scan_mask(Call& call) {
  dispatch_mask(call.tensor("mask"), [&](const Mask& mask, auto element) {
    const int64_t heads = mask.batch * mask.heads, query_blocks = ceil_div(mask.rows, kBlockSize),
                  key_blocks = ceil_div(mask.columns, kBlockSize);
    ScanParams params = {mask,
                         read_bits(call, "block_mask", heads, query_blocks, key_blocks),
                         nullptr,
                         static_cast<int>(query_blocks),
                         static_cast<int>(ceil_div(key_blocks, 32)),
                         1};
    if (!call.skip_none()) {
      const Tensor attended = call.tensor("attended").dtype_is(DType::kUInt8);
      const int64_t key_heads = attended.extent(1);
      attended.require(key_heads > 0 && mask.heads % key_heads == 0, "must have heads that divide the mask's");
      params.attended = attended.shape_is({mask.batch, key_heads, mask.columns + 1}).contiguous().as<uint8_t>();
      params.gqa_group = static_cast<int>(mask.heads / key_heads);
    }
    call.run(Launch<ScanParams>{
        {"simt", "scan_mask"}, scan_mask_kernel<decltype(element)>, heads * query_blocks, kThreads, params});
  });
}

const Binding kBindings[] = {{"compact_keys", compact_keys}, {"scan_mask", scan_mask}};

}  // namespace
}  // namespace ck::attention
