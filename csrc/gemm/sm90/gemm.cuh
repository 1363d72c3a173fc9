// a @ weight.T on Hopper, as a persistent, warp-specialized kernel. One producer thread keeps a TMA pipeline full. Each
// consumer warpgroup does the wgmma and the epilogue of 64 rows, while the pipeline fills for the next tile.
#pragma once

#include "core/sm90/mbarrier.cuh"
#include "core/sm90/wgmma.cuh"
#include "gemm/mma/epilogue.cuh"

namespace ck::gemm::sm90 {

using namespace ck::sm90;

constexpr int kWarpgroupM = 64, kKStepBytes = 32;
constexpr int kSwizzleAlignment = 1024, kHopperSmemBytes = 227 * 1024;

template <int kM_, int kN_>
struct Tile {
  static constexpr int kM = kM_, kN = kN_;
  static constexpr int kConsumers = kM / kWarpgroupM, kThreads = (kConsumers + 1) * kWarpgroupSize;
  static constexpr int kStageBytes = (kM + kN) * kSwizzleBytes;
  static constexpr int kStages = 216 * 1024 / kStageBytes;
  // Three warpgroups get 168 registers a thread, so the producer gives most of its own to the consumers.
  static constexpr bool kUsesSetmaxnreg = kConsumers == 2 && kN == 256;

  using WarpgroupEpilogueSmem = EpilogueSmem<kWarpgroupM, kN>;
  static constexpr int kEpilogueOffset = kStages * kStageBytes;
  static constexpr int kBarriersOffset = kEpilogueOffset + kConsumers * sizeof(WarpgroupEpilogueSmem);
  static constexpr int kSmemBytes = kBarriersOffset + 2 * kStages * Mbarrier::kBytes + kSwizzleAlignment;
  static_assert(kSmemBytes <= kHopperSmemBytes);
};

template <class Tile, class Terms>
struct Params {
  TensorMap a, weight;
  TileScheduler<Tile::kM, Tile::kN> scheduler;
  int k_bytes;
  ColumnOrder order;
  Terms epilogue;
};

// A stage and phase of the pipeline. Each stage has a full and an empty barrier.
template <class Tile>
class Pipeline {
 public:
  CK_DEVICE explicit Pipeline(uint32_t smem) : smem_(smem) {}

  CK_DEVICE uint32_t a() const { return smem_ + stage_ * Tile::kStageBytes; }
  CK_DEVICE uint32_t weight() const { return a() + Tile::kM * kSwizzleBytes; }
  CK_DEVICE Mbarrier full() const { return barrier(stage_); }
  CK_DEVICE Mbarrier empty() const { return barrier(Tile::kStages + stage_); }
  CK_DEVICE void consumer_wait() const { full().wait(phase_); }
  CK_DEVICE void producer_acquire() const { empty().wait(phase_ ^ 1); }

  CK_DEVICE void advance() {
    if (++stage_ == Tile::kStages) stage_ = 0, phase_ ^= 1;
  }

 private:
  CK_DEVICE Mbarrier barrier(uint32_t index) const {
    return Mbarrier(smem_ + Tile::kBarriersOffset + index * Mbarrier::kBytes);
  }

  uint32_t smem_, stage_ = 0, phase_ = 0;
};

template <class Tile, class Terms, class Body>
CK_DEVICE void for_each_tile(const Params<Tile, Terms>& params, Body body) {
  for (uint32_t index = blockIdx.x; index < params.scheduler.count(); index += gridDim.x) body(params.scheduler[index]);
}

template <class Tile, class Terms>
CK_DEVICE void producer(const Params<Tile, Terms>& params, Pipeline<Tile> pipeline) {
  for_each_tile(params, [&](TileCoord tile) {
    for (int byte = 0; byte < params.k_bytes; byte += kSwizzleBytes, pipeline.advance()) {
      pipeline.producer_acquire();
      const Mbarrier full = pipeline.full();
      full.arrive_expect_tx(Tile::kStageBytes);
      full.tma_load(pipeline.a(), params.a, tile.row, byte);
      if (params.order.is_interleaved) {
        full.tma_load_interleaved(pipeline.weight(), params.weight, tile.column, byte);
      } else {
        full.tma_load(pipeline.weight(), params.weight, tile.column, byte);
      }
    }
  });
}

template <class Element, class Tile, class Terms>
CK_DEVICE void consumer(const Params<Tile, Terms>& params, Pipeline<Tile> pipeline,
                        typename Tile::WarpgroupEpilogueSmem& epilogue_smem, int warpgroup) {
  const int thread = threadIdx.x % kWarpgroupSize;
  const auto release = [&](Mbarrier empty) {
    if (thread % kWarpSize == 0) empty.arrive();
  };
  AccOf<Element> acc[1][Tile::kN / 8][4] = {};
  for_each_tile(params, [&](TileCoord tile) {
    tile.row += warpgroup * kWarpgroupM;
    const EpilogueLoader<kWarpgroupM, Tile::kN, kWarpgroupSize> epilogue_loader(params.epilogue, params.order, tile,
                                                                                thread);
    Mbarrier previous = pipeline.empty();
    fence_operand(acc[0]);
#pragma unroll 1
    for (int byte = 0; byte < params.k_bytes; byte += kSwizzleBytes, pipeline.advance()) {
      const uint64_t a = smem_desc_swizzle128(pipeline.a() + warpgroup * kWarpgroupM * kSwizzleBytes),
                     b = smem_desc_swizzle128(pipeline.weight());
      pipeline.consumer_wait();
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kSwizzleBytes; step += kKStepBytes) {
        wgmma(Element{}, acc[0], a + step / 16, b + step / 16, step > 0 || byte > 0);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (byte > 0) release(previous);
      previous = pipeline.empty();
    }
    // The first barrier keeps the last tile's scales until every warp has used them.
    sync_warpgroup(warpgroup);
    epilogue_loader.store_to_smem(params.epilogue, epilogue_smem, thread);
    sync_warpgroup(warpgroup);
    wgmma_wait<0>();
    fence_operand(acc[0]);
    release(previous);
    warp_epilogue(params.epilogue, epilogue_smem, params.order, tile, TileCoord{thread / kWarpSize * 16, 0}, acc);
  });
}

template <class Element, class Tile, class Terms>
__global__ void __launch_bounds__(Tile::kThreads, 1) gemm_kernel(const __grid_constant__ Params<Tile, Terms> params) {
  extern __shared__ uint8_t unaligned[];
  uint8_t* const smem = unaligned + (0u - smem_address(unaligned)) % kSwizzleAlignment;
  const Pipeline<Tile> pipeline(smem_address(smem));
  if (threadIdx.x == 0) {
    Pipeline<Tile> state = pipeline;
    for (int stage = 0; stage < Tile::kStages; ++stage, state.advance()) {
      state.full().initialize(1);
      state.empty().initialize(Tile::kConsumers * kWarpgroupSize / kWarpSize);
    }
    fence_async_proxy();
  }
  __syncthreads();

  // The shuffle tells the compiler that it is warp-uniform.
  const int warpgroup = __shfl_sync(0xffffffffu, threadIdx.x / kWarpgroupSize, 0);
  if (warpgroup == Tile::kConsumers) {
    if constexpr (Tile::kUsesSetmaxnreg) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x % kWarpgroupSize == 0) producer(params, pipeline);
  } else {
    if constexpr (Tile::kUsesSetmaxnreg) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    auto* const epilogue_smem = reinterpret_cast<typename Tile::WarpgroupEpilogueSmem*>(smem + Tile::kEpilogueOffset);
    consumer<Element>(params, pipeline, epilogue_smem[warpgroup], warpgroup);
  }
}

}  // namespace ck::gemm::sm90
