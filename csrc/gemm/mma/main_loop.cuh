// The main loop of a @ weight.T on mma.sync. A block takes one tile. Its operands pass through a ring of stages in
// shared memory, and from there into registers one step ahead of their products.
#pragma once

#include "core/async_copy.cuh"
#include "core/mma.cuh"
#include "core/view.h"
#include "gemm/mma/finish.cuh"

namespace ck::gemm {

constexpr int kStepBytes = 32, kChunkBytes = 16, kPackedTileRows = 128;
constexpr bool kHasAsyncCopy = CK_CUDA_ARCH >= 800;

template <int kRows_, int kColumns_, int kWarpsDown, int kWarpsAcross, int kDepth_, int kStages_, int kBlocks_ = 1>
struct Tile {
  static constexpr int kRows = kRows_, kColumns = kColumns_, kDepth = kDepth_, kStages = kStages_;
  static constexpr int kThreads = kWarpsDown * kWarpsAcross * kWarp, kBlocks = kBlocks_;
  static constexpr int kDown = kRows / kWarpsDown / 16, kAcross = kColumns / kWarpsAcross / 8;
  static constexpr int kSteps = kDepth / kStepBytes, kChunksInRow = kDepth / kChunkBytes;
  static constexpr int kOperandBytes = (kRows + kColumns) * kDepth;
  static_assert((kDepth == 64 || kDepth == 128) && kStages >= 2);

  static CK_DEVICE Corner warp_corner() {
    const int warp = threadIdx.x / kWarp;
    return {warp % kWarpsDown * kDown * 16, warp / kWarpsDown * kAcross * 8};
  }

  // The same chunk of 8 neighbouring rows lies in 8 different groups of banks.
  static CK_DEVICE uint32_t offset(int row, int chunk) {
    return row * kDepth + (chunk ^ row / (128 / kDepth) % kChunksInRow) * kChunkBytes;
  }
};

// Strides in bytes, which describe a plain matrix as well as SVDQuant's tiles of 128 rows by one step.
struct Operand {
  const uint8_t* data;
  int rows;
  uint32_t tile_stride, row_stride, step_stride;

  static Operand plain(const View& matrix) {
    const auto stride = static_cast<uint32_t>(matrix.strides[0] * info(matrix.dtype).bytes);
    return {static_cast<const uint8_t*>(matrix.data), static_cast<int>(matrix.rows()), kPackedTileRows * stride, stride,
            kStepBytes};
  }

  CK_DEVICE int64_t row_offset(int row) const {
    return int64_t{tile_stride} * (row / kPackedTileRows) + row % kPackedTileRows * row_stride;
  }
};

template <class Tile>
struct Operands {
  Operand a, weight;
  int depth_bytes;
  TileOrder<Tile::kRows, Tile::kColumns> order;
};

// One thread's share of an operand's way into shared memory. What lies past the matrix becomes zero.
template <class Tile, int kRows>
class OperandLoader {
 public:
  CK_DEVICE OperandLoader(const Operand& operand, int first_row, uint32_t place) {
    const int row = threadIdx.x / Tile::kChunksInRow, chunk = threadIdx.x % Tile::kChunksInRow;
    source_ =
        operand.data + operand.row_offset(first_row + row) + chunk / 2 * operand.step_stride + chunk % 2 * kChunkBytes;
    pass_stride_ = kRowsAtOnce * operand.row_stride, stage_stride_ = Tile::kSteps * operand.step_stride;
    target_ = place + Tile::offset(row, chunk);
    rows_left_ = operand.rows - first_row - row;
  }

  // The next kDepth bytes of each row. `in_row` is false once this thread's chunk is past their end.
  CK_DEVICE void start(uint32_t stage, bool in_row) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const bool exists = in_row && i * kRowsAtOnce < rows_left_;
      const uint8_t* const source = source_ + i * pass_stride_;
      if constexpr (kHasAsyncCopy) {
        copy_async(stage + target_ + i * kRowsAtOnce * Tile::kDepth, source, exists);
      } else {
        held_[i] = exists ? __ldg(reinterpret_cast<const uint4*>(source)) : uint4{};
      }
    }
    source_ += stage_stride_;
  }

  // On Turing the chunks wait in registers.
  CK_DEVICE void land(uint32_t stage) const {
#pragma unroll
    for (int i = 0; i < kChunks * !kHasAsyncCopy; ++i) {
      *static_cast<uint4*>(__cvta_shared_to_generic(stage + target_ + i * kRowsAtOnce * Tile::kDepth)) = held_[i];
    }
  }

 private:
  static constexpr int kRowsAtOnce = Tile::kThreads / Tile::kChunksInRow, kChunks = kRows / kRowsAtOnce;
  static_assert(kRowsAtOnce % 8 == 0 && kRows % kRowsAtOnce == 0 && kPackedTileRows % kRows == 0);

  const uint8_t* source_;
  uint32_t pass_stride_, stage_stride_, target_;
  int rows_left_;
  uint4 held_[kChunks];
};

// The few stages of a ring hide the latency of the L2 cache, but not that of memory. So the blocks in the top row of
// tiles, which are the first to meet each part of the weight, ask the cache for it well ahead.
template <class Tile>
class WeightPrefetcher {
 public:
  CK_DEVICE WeightPrefetcher(const Operands<Tile>& operands, Corner tile) {
    static_assert(Tile::kColumns <= Tile::kThreads);
    const Operand& weight = operands.weight;
    const int row = tile.column + threadIdx.x;
    const bool takes_part =
        tile.row == 0 && threadIdx.x < Tile::kColumns && row < weight.rows && weight.step_stride == kStepBytes;
    row_ = weight.data + weight.row_offset(row);
    end_ = takes_part ? operands.depth_bytes : 0;
    for (int byte = Tile::kStages * Tile::kDepth; byte < kAhead; byte += kLine) fetch(byte);
  }

  // `done` bytes of each row have been multiplied.
  CK_DEVICE void advance(int done) const {
    if (done % kLine == 0) fetch(done + kAhead);
  }

 private:
  static constexpr int kLine = 128, kAhead = 1024;

  CK_DEVICE void fetch(int byte) const {
    if (byte < end_) prefetch_line(row_ + byte);
  }

  const uint8_t* row_;
  int end_;
};

// A warp's operands for one step.
template <class Tile>
struct Fragments {
  uint32_t a[Tile::kDown][4], weight[Tile::kAcross / 2][4];

  CK_DEVICE void load(uint32_t stage, int step) {
    const int lane = threadIdx.x % kWarp;
    const Corner warp = Tile::warp_corner();
    const uint32_t own_a = Tile::offset(warp.row + lane % 16, lane / 16) ^ step * kStepBytes;
    const uint32_t own_weight =
        Tile::offset(Tile::kRows + warp.column + lane / 16 * 8 + lane % 8, lane / 8 % 2) ^ step * kStepBytes;
#pragma unroll
    for (int i = 0; i < Tile::kDown; ++i) load_tiles(a[i], stage + own_a + i * 16 * Tile::kDepth);
#pragma unroll
    for (int j = 0; j < Tile::kAcross / 2; ++j) load_tiles(weight[j], stage + own_weight + j * 16 * Tile::kDepth);
  }

  template <class Element, class Sum>
  CK_DEVICE void multiply_add(Element element, Sum (&sums)[4], int i, int j) const {
    ck::multiply_add(element, sums, a[i], weight[j / 2][j % 2 * 2], weight[j / 2][j % 2 * 2 + 1]);
  }
};

template <class Tile, class Product>
constexpr int kSharedBytes = Tile::kStages * (Tile::kOperandBytes + Product::kExtraBytes);

// Product keeps the sums, and may have kExtraBytes of its own at the end of each stage. It has:
//   start(extra): begins to copy those for the next stage
//   Step: all that a step needs in registers, with load(stage, step)
//   multiply_add(step)
template <class Tile, class Product>
CK_DEVICE void run_main_loop(const Operands<Tile>& operands, Corner tile, uint32_t shared, Product& product) {
  constexpr uint32_t kStageBytes = Tile::kOperandBytes + Product::kExtraBytes;
  static_assert(kStageBytes % 128 == 0 && kSharedBytes<Tile, Product> <= kRtxSharedBytes);
  OperandLoader<Tile, Tile::kRows> a(operands.a, tile.row, 0);
  OperandLoader<Tile, Tile::kColumns> weight(operands.weight, tile.column, Tile::kRows * Tile::kDepth);
  int unread = operands.depth_bytes - threadIdx.x % Tile::kChunksInRow * kChunkBytes;
  uint32_t filling = shared;
  const auto fill = [&](uint32_t stage) {
    filling = stage;
    a.start(stage, unread > 0), weight.start(stage, unread > 0);
    product.start(stage + Tile::kOperandBytes);
    unread -= Tile::kDepth;
    if constexpr (kHasAsyncCopy) commit_copies();
  };
  const auto land = [&] { a.land(filling), weight.land(filling); };

#pragma unroll
  for (int stage = 0; stage < Tile::kStages; ++stage) fill(shared + stage * kStageBytes), land();
  const WeightPrefetcher<Tile> prefetcher(operands, tile);
  if constexpr (kHasAsyncCopy) wait_for_copies<Tile::kStages - 1>();
  __syncthreads();

  uint32_t reading = shared;
  typename Product::Step steps[2];
  steps[0].load(reading, 0);
#pragma unroll 1
  for (int done = 0; done < operands.depth_bytes; done += Tile::kDepth) {
    prefetcher.advance(done);
#pragma unroll
    for (int step = 0; step < Tile::kSteps - 1; ++step) {
      steps[(step + 1) % 2].load(reading, step + 1);
      product.multiply_add(steps[step % 2]);
    }
    // The last step is in registers. After the barrier, this stage is free and the next one is whole.
    land();
    if constexpr (kHasAsyncCopy) wait_for_copies<Tile::kStages - 2>();
    __syncthreads();
    const uint32_t freed = reading;
    reading = reading == shared + (Tile::kStages - 1) * kStageBytes ? shared : reading + kStageBytes;
    steps[0].load(reading, 0);
    fill(freed);
    product.multiply_add(steps[1]);
  }
  if constexpr (kHasAsyncCopy) wait_for_copies<0>();
  __syncthreads();
}

// The whole kernel. Product also has `sums`, and complete(tile), which makes them final.
// If it kSparesRegisters, the epilogue's factors are on their way during the main loop.
template <class Tile, class Product>
CK_DEVICE void multiply_tile(const Operands<Tile>& operands, const Epilogue& epilogue, Corner tile, Product& product) {
  extern __shared__ __align__(128) uint8_t shared[];
  if constexpr (!Product::kSparesRegisters) run_main_loop(operands, tile, shared_address(shared), product);
  const PendingFactors<Tile::kRows, Tile::kColumns, Tile::kThreads> pending(epilogue, tile, threadIdx.x);
  if constexpr (Product::kSparesRegisters) run_main_loop(operands, tile, shared_address(shared), product);
  auto& factors = *reinterpret_cast<Factors<Tile::kRows, Tile::kColumns>*>(shared);
  pending.publish(epilogue, factors, threadIdx.x);
  product.complete(tile);
  __syncthreads();
  finish_warp(epilogue, factors, tile, Tile::warp_corner(), product.sums);
}

}  // namespace ck::gemm
