// The multistage mainloop of a @ weight.T on mma.sync. A block takes one tile. Its operands pass through a cp.async
// pipeline in shared memory, and from there into registers one K step ahead of their mma.
#pragma once

#include <cmath>

#include "binding/launch_mma.cuh"
#include "core/cp_async.cuh"
#include "core/mma.cuh"
#include "core/view.h"
#include "gemm/mma/epilogue.cuh"

namespace ck::gemm {

constexpr int kKStepBytes = 32, kChunkBytes = 16, kPackedTileRows = 128;
constexpr bool kHasCpAsync = CK_CUDA_ARCH >= 800;

template <int kM_, int kN_, int kWarpsM, int kWarpsN, int kKBytes_, int kStages_, int kMinBlocksPerSm_ = 1>
struct Tile {
  // Turing stages its copies in registers, one stage ahead, so it would gain nothing from a third.
  static constexpr int stages_on(int arch) { return arch == kTuring ? 2 : kStages_; }

  static constexpr int kM = kM_, kN = kN_, kKBytes = kKBytes_, kStages = stages_on(CK_CUDA_ARCH);
  static constexpr int kThreads = kWarpsM * kWarpsN * kWarpSize, kMinBlocksPerSm = kMinBlocksPerSm_;
  static constexpr int kFragsM = kM / kWarpsM / 16, kFragsN = kN / kWarpsN / 8;
  static constexpr int kKSteps = kKBytes / kKStepBytes, kChunksInRow = kKBytes / kChunkBytes;
  static constexpr int kOperandBytes = (kM + kN) * kKBytes;
  static constexpr bool kPrefetchesWeight = true;
  static constexpr int kRunBytes = 0;
  static_assert((kKBytes == 64 || kKBytes == 128) && kStages >= 2);

  static CK_DEVICE TileCoord warp_coord() {
    const int warp = threadIdx.x / kWarpSize;
    return {warp % kWarpsM * kFragsM * 16, warp / kWarpsM * kFragsN * 8};
  }

  // An XOR swizzle: the same chunk of 8 adjacent rows has no bank conflict.
  static CK_DEVICE uint32_t offset(int row, int chunk) {
    return row * kKBytes + (chunk ^ row / (128 / kKBytes) % kChunksInRow) * kChunkBytes;
  }
};

template <class Tile, int kRows, bool kIsInterleaved = false>
class OperandLoader;

// Strides in bytes, which describe a row-major matrix as well as SVDQuant's tiles of 128 rows by one K step.
struct Operand {
  template <class Tile, int kRows>
  using Loader = OperandLoader<Tile, kRows>;

  const uint8_t* data;
  int rows;
  uint32_t tile_stride, row_stride, step_stride;

  static Operand plain(const View& matrix) {
    const auto stride = static_cast<uint32_t>(matrix.strides[0] * info(matrix.dtype).bytes);
    return {static_cast<const uint8_t*>(matrix.data), static_cast<int>(matrix.rows()), kPackedTileRows * stride, stride,
            kKStepBytes};
  }

  CK_DEVICE int64_t row_offset(int row) const {
    return int64_t{tile_stride} * (row / kPackedTileRows) + row % kPackedTileRows * row_stride;
  }
};

// `A` names the Loader that copies it.
template <class Tile, class A = Operand>
struct Operands {
  A a;
  Operand weight;
  int k_bytes;
  TileScheduler<Tile::kM, Tile::kN> scheduler;
};

// One thread's part of copying an operand to shared memory. What is out of bounds becomes zero.
template <class Tile, int kRows, bool kIsInterleaved>
class OperandLoader {
 public:
  CK_DEVICE OperandLoader(const Operand& operand, int first_row, uint32_t smem_offset) {
    const int row = threadIdx.x / Tile::kChunksInRow, chunk = threadIdx.x % Tile::kChunksInRow;
    first_row += order(row);
    source_ = operand.data + operand.row_offset(first_row) + chunk / 2 * operand.step_stride + chunk % 2 * kChunkBytes;
    row_stride_ = operand.row_stride, stage_stride_ = Tile::kKSteps * operand.step_stride;
    target_ = smem_offset + Tile::offset(row, chunk);
    rows_left_ = operand.rows - first_row;
  }

  // The next kKBytes of each row. `in_row` is false once this thread's chunk is past K.
  CK_DEVICE void issue(uint32_t stage, bool in_row) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const bool valid = in_row && order(i * kRowsPerPass) < rows_left_;
      const uint8_t* const source = source_ + order(i * kRowsPerPass) * row_stride_;
      if constexpr (kHasCpAsync) {
        cp_async(stage + target_ + i * kRowsPerPass * Tile::kKBytes, source, valid);
      } else {
        staged_[i] = valid ? __ldg(reinterpret_cast<const uint4*>(source)) : uint4{};
      }
    }
    source_ += stage_stride_;
  }

  // Turing has no cp.async, so there the chunks are staged in registers.
  CK_DEVICE void commit_stage(uint32_t stage) const {
#pragma unroll
    for (int i = 0; i < kChunks * !kHasCpAsync; ++i) {
      *static_cast<uint4*>(__cvta_shared_to_generic(stage + target_ + i * kRowsPerPass * Tile::kKBytes)) = staged_[i];
    }
  }

 private:
  static constexpr int kRowsPerPass = Tile::kThreads / Tile::kChunksInRow, kChunks = kRows / kRowsPerPass;
  static_assert(kRowsPerPass % 8 == 0 && kRows % kRowsPerPass == 0);

  // It permutes bits, so a thread's row and a pass's add up.
  static CK_DEVICE constexpr int order(int row) { return ColumnOrder{kIsInterleaved}(row); }

  const uint8_t* source_;
  uint32_t row_stride_, stage_stride_, target_;
  int rows_left_;
  uint4 staged_[kChunks];
};

// The pipeline's few stages hide the latency of L2, but not that of DRAM. So the blocks in the top row of tiles, which
// are the first to read each part of the weight, prefetch it into L2 well ahead.
template <class Tile>
class WeightPrefetcher {
 public:
  template <class A>
  CK_DEVICE WeightPrefetcher(const Operands<Tile, A>& operands, TileCoord tile) {
    static_assert(Tile::kN <= Tile::kThreads);
    const Operand& weight = operands.weight;
    const int row = tile.column + threadIdx.x;
    const bool is_active =
        tile.row == 0 && threadIdx.x < Tile::kN && row < weight.rows && weight.step_stride == kKStepBytes;
    row_ = weight.data + weight.row_offset(row);
    end_ = is_active ? operands.k_bytes : 0;
    for (int byte = Tile::kStages * Tile::kKBytes; byte < kPrefetchDistance; byte += kLine) fetch(byte);
  }

  // `k_offset` bytes of each row have been multiplied.
  CK_DEVICE void advance(int k_offset) const {
    if (k_offset % kLine == 0) fetch(k_offset + kPrefetchDistance);
  }

 private:
  static constexpr int kLine = 128, kPrefetchDistance = 1024;

  CK_DEVICE void fetch(int byte) const {
    if (Tile::kPrefetchesWeight && byte < end_) prefetch_l2(row_ + byte);
  }

  const uint8_t* row_;
  int end_;
};

// A warp's operands for one K step.
template <class Tile>
struct Fragments {
  uint32_t a[Tile::kFragsM][4], weight[Tile::kFragsN / 2][4];

  CK_DEVICE void load(uint32_t stage, int step) {
    const int lane = threadIdx.x % kWarpSize;
    const TileCoord warp = Tile::warp_coord();
    const uint32_t a_offset = Tile::offset(warp.row + lane % 16, lane / 16) ^ step * kKStepBytes;
    const uint32_t weight_offset =
        Tile::offset(Tile::kM + warp.column + lane / 16 * 8 + lane % 8, lane / 8 % 2) ^ step * kKStepBytes;
#pragma unroll
    for (int i = 0; i < Tile::kFragsM; ++i) ldmatrix_x4(a[i], stage + a_offset + i * 16 * Tile::kKBytes);
#pragma unroll
    for (int j = 0; j < Tile::kFragsN / 2; ++j) ldmatrix_x4(weight[j], stage + weight_offset + j * 16 * Tile::kKBytes);
  }

  template <class Element, class Acc>
  CK_DEVICE void mma(Element element, Acc& acc, int i, int j) const {
    ck::mma(element, acc, a[i], weight[j / 2][j % 2 * 2], weight[j / 2][j % 2 * 2 + 1]);
  }
};

template <class Tile, class WarpMma>
constexpr int smem_bytes_on(int arch) {
  return Tile::stages_on(arch) * (Tile::kOperandBytes + WarpMma::kExtraStageBytes);
}

template <class Tile, class WarpMma>
constexpr int kSmemBytes = smem_bytes_on<Tile, WarpMma>(CK_CUDA_ARCH);

// WarpMma keeps the accumulator, and may have kExtraStageBytes of its own at the end of each stage. It has:
//   kInterleavesColumns: see ColumnOrder
//   issue(extra): issues the copy of those for the next stage
//   Step: all that a K step needs in registers, with load(stage, step)
//   mma(step)
//   end_run(): after each kRunBytes of K but the last, if the tile has those
template <class Tile, class A, class WarpMma>
CK_DEVICE void mainloop(const Operands<Tile, A>& operands, TileCoord tile, uint32_t smem, WarpMma& warp_mma) {
  constexpr uint32_t kStageBytes = Tile::kOperandBytes + WarpMma::kExtraStageBytes;
  // Right after the barrier all warps would issue their copies at once, with the tensor cores idle. Given a stage to
  // spare, the weight's wait for one K step, and given two, all do: 8% faster with the largest tile on an H100.
  // SVDQuant, which has extra bytes, spills on sm_120 unless all do.
  constexpr bool kDefersWeight = kHasCpAsync && Tile::kKSteps == 2 && Tile::kStages > 2;
  constexpr bool kDefersA = kDefersWeight && (Tile::kStages > 3 || WarpMma::kExtraStageBytes > 0);
  constexpr int kFilled = Tile::kStages - kDefersWeight;
  static_assert(kStageBytes % 128 == 0 && kSmemBytes<Tile, WarpMma> <= kRtxSmemBytes);
  typename A::template Loader<Tile, Tile::kM> a(operands.a, tile.row, 0);
  OperandLoader<Tile, Tile::kN, WarpMma::kInterleavesColumns> weight(operands.weight, tile.column,
                                                                     Tile::kM * Tile::kKBytes);
  int k_remaining = operands.k_bytes - threadIdx.x % Tile::kChunksInRow * kChunkBytes;
  uint32_t write_stage = smem;
  const auto begin_stage = [&](uint32_t stage) { write_stage = stage, a.issue(stage, k_remaining > 0); };
  const auto finish_stage = [&] {
    weight.issue(write_stage, k_remaining > 0);
    warp_mma.issue(write_stage + Tile::kOperandBytes);
    k_remaining -= Tile::kKBytes;
    if constexpr (kHasCpAsync) cp_async_commit();
  };
  const auto commit_stage = [&] { a.commit_stage(write_stage), weight.commit_stage(write_stage); };

#pragma unroll
  for (int stage = 0; stage < kFilled; ++stage) begin_stage(smem + stage * kStageBytes), finish_stage(), commit_stage();
  uint32_t freed = smem + (Tile::kStages - 1) * kStageBytes;
  if constexpr (kDefersWeight && !kDefersA) begin_stage(freed);
  const WeightPrefetcher<Tile> prefetcher(operands, tile);
  if constexpr (kHasCpAsync) cp_async_wait<kFilled - 1>();
  __syncthreads();

  uint32_t read_stage = smem;
  typename WarpMma::Step steps[2];
  steps[0].load(read_stage, 0);
  const auto multiply_stage = [&](int k_offset) {
    prefetcher.advance(k_offset);
#pragma unroll
    for (int step = 0; step < Tile::kKSteps - 1; ++step) {
      steps[(step + 1) % 2].load(read_stage, step + 1);
      if constexpr (kDefersA) begin_stage(freed);
      if constexpr (kDefersWeight) finish_stage();
      warp_mma.mma(steps[step % 2]);
    }
    // The last K step is in registers. After the barrier, this stage is empty and the next one is full.
    commit_stage();
    if constexpr (kHasCpAsync) cp_async_wait<Tile::kStages - 2>();
    __syncthreads();
    freed = read_stage;
    read_stage = read_stage == smem + (Tile::kStages - 1) * kStageBytes ? smem : read_stage + kStageBytes;
    steps[0].load(read_stage, 0);
    if constexpr (!kDefersA) begin_stage(freed);
    if constexpr (!kDefersWeight) finish_stage();
    warp_mma.mma(steps[1]);
  };
  // Two loops, since in one ptxas would predicate all of end_run() and issue it for every stage.
#pragma unroll 1
  for (int k_offset = 0;;) {
    const int end = Tile::kRunBytes ? min(k_offset + Tile::kRunBytes, operands.k_bytes) : operands.k_bytes;
#pragma unroll 1
    for (; k_offset < end; k_offset += Tile::kKBytes) multiply_stage(k_offset);
    if (end == operands.k_bytes) break;
    if constexpr (Tile::kRunBytes > 0) warp_mma.end_run();
  }
  if constexpr (kDefersWeight && !kDefersA) cp_async_commit();
  if constexpr (kHasCpAsync) cp_async_wait<0>();
  __syncthreads();
}

// The whole kernel. WarpMma also has `acc`, and finalize(tile), which runs between the mainloop and the epilogue. With
// kPrefetchesEpilogue, the epilogue's scales are loaded into registers before the mainloop. Terms is an Epilogue, or
// derives from it and has a `warp_epilogue` of its own.
template <class Tile, class A, class Terms, class WarpMma>
CK_DEVICE void gemm_tile(const Operands<Tile, A>& operands, const Terms& epilogue, TileCoord tile, WarpMma& warp_mma) {
  extern __shared__ __align__(128) uint8_t smem[];
  constexpr ColumnOrder kOrder{WarpMma::kInterleavesColumns};
  if constexpr (!WarpMma::kPrefetchesEpilogue) mainloop(operands, tile, smem_address(smem), warp_mma);
  const EpilogueLoader<Tile::kM, Tile::kN, Tile::kThreads> epilogue_loader(epilogue, kOrder, tile, threadIdx.x);
  if constexpr (WarpMma::kPrefetchesEpilogue) mainloop(operands, tile, smem_address(smem), warp_mma);
  auto& epilogue_smem = *reinterpret_cast<EpilogueSmem<Tile::kM, Tile::kN>*>(smem);
  epilogue_loader.store_to_smem(epilogue, epilogue_smem, threadIdx.x);
  warp_mma.finalize(tile);
  __syncthreads();
  warp_epilogue(epilogue, epilogue_smem, kOrder, tile, Tile::warp_coord(), warp_mma.acc);
}

// A band of rows stays in L2 while the weight streams past it, if it is a small part of that cache. Where it cannot,
// the tiles in progress read the least from DRAM as a square.
template <class Tile>
TileScheduler<Tile::kM, Tile::kN> schedule_tiles(int64_t m, int64_t n, int64_t k_bytes) {
  const Gpu gpu = current_gpu();
  const auto square =
      static_cast<int64_t>(std::sqrt(gpu.multiprocessors * Tile::kMinBlocksPerSm * Tile::kM * Tile::kN));
  return {m, n, std::max(square, gpu.l2_bytes / 4 / k_bytes)};
}

template <class Tile, class WarpMma, class Params>
void launch_tiles(void (*kernel)(Params), int64_t blocks, Stream stream, Params params) {
  // A lone block of four warps leaves the tensor cores idle at each of its barriers.
  constexpr int kWanted = std::max(Tile::kMinBlocksPerSm, Tile::kThreads < 8 * kWarpSize ? 2 : 1);
  static_assert(blocks_per_sm(kTuring, Tile::kThreads, smem_bytes_on<Tile, WarpMma>(kTuring)) >= kWanted);
  static_assert(blocks_per_sm(kRtx, Tile::kThreads, smem_bytes_on<Tile, WarpMma>(kRtx)) >= kWanted);
  launch_mma(kernel, blocks, Tile::kThreads, stream, params, smem_bytes_on<Tile, WarpMma>);
}

}  // namespace ck::gemm
