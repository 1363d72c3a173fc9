// a @ weight.T on Hopper. Each block stays on its multiprocessor and takes tile after tile: one thread keeps a ring of
// stages filled, and each other warpgroup multiplies 64 rows and finishes them, while the ring fills for the next tile.
#pragma once

#include "core/sm90/barrier.cuh"
#include "core/sm90/wgmma.cuh"
#include "gemm/mma/finish.cuh"

namespace ck::gemm::sm90 {

using namespace ck::sm90;

constexpr int kGroupRows = 64, kStepBytes = 32;
constexpr int kSwizzleAlignment = 1024, kHopperSharedBytes = 227 * 1024;

template <int kRows_, int kColumns_>
struct Tile {
  static constexpr int kRows = kRows_, kColumns = kColumns_;
  static constexpr int kConsumers = kRows / kGroupRows, kThreads = (kConsumers + 1) * kWarpgroup;
  static constexpr int kStageBytes = (kRows + kColumns) * kBoxBytes;
  static constexpr int kStages = 216 * 1024 / kStageBytes;
  // Three warpgroups get 168 registers a thread, so the one that loads gives most of its own to the others.
  static constexpr bool kMovesRegisters = kConsumers == 2 && kColumns == 256;

  using GroupFactors = Factors<kGroupRows, kColumns>;
  static constexpr int kFactorsOffset = kStages * kStageBytes;
  static constexpr int kBarriersOffset = kFactorsOffset + kConsumers * sizeof(GroupFactors);
  static constexpr int kSharedBytes = kBarriersOffset + 2 * kStages * Barrier::kBytes + kSwizzleAlignment;
  static_assert(kSharedBytes <= kHopperSharedBytes);
};

template <class Tile>
struct Params {
  TensorMap a, weight;
  TileOrder<Tile::kRows, Tile::kColumns> order;
  int depth_bytes;
  Epilogue epilogue;
};

// A place in the ring of stages.
template <class Tile>
class Ring {
 public:
  CK_DEVICE explicit Ring(uint32_t shared) : shared_(shared) {}

  CK_DEVICE uint32_t a() const { return shared_ + stage_ * Tile::kStageBytes; }
  CK_DEVICE uint32_t weight() const { return a() + Tile::kRows * kBoxBytes; }
  CK_DEVICE Barrier filled() const { return barrier(stage_); }
  CK_DEVICE Barrier emptied() const { return barrier(Tile::kStages + stage_); }
  CK_DEVICE void wait_until_filled() const { filled().wait(parity_); }
  CK_DEVICE void wait_until_empty() const { emptied().wait(parity_ ^ 1); }

  CK_DEVICE void advance() {
    if (++stage_ == Tile::kStages) stage_ = 0, parity_ ^= 1;
  }

 private:
  CK_DEVICE Barrier barrier(uint32_t index) const {
    return Barrier(shared_ + Tile::kBarriersOffset + index * Barrier::kBytes);
  }

  uint32_t shared_, stage_ = 0, parity_ = 0;
};

template <class Tile, class Body>
CK_DEVICE void for_each_tile(const Params<Tile>& params, Body body) {
  for (uint32_t index = blockIdx.x; index < params.order.count(); index += gridDim.x) body(params.order[index]);
}

template <class Tile>
CK_DEVICE void produce(const Params<Tile>& params, Ring<Tile> ring) {
  for_each_tile(params, [&](Corner tile) {
    for (int byte = 0; byte < params.depth_bytes; byte += kBoxBytes, ring.advance()) {
      ring.wait_until_empty();
      const Barrier filled = ring.filled();
      filled.arrive_expecting(Tile::kStageBytes);
      filled.copy_box(ring.a(), params.a, tile.row, byte);
      filled.copy_box(ring.weight(), params.weight, tile.column, byte);
    }
  });
}

template <class Element, class Tile>
CK_DEVICE void consume(const Params<Tile>& params, Ring<Tile> ring, typename Tile::GroupFactors& factors, int group) {
  const int thread = threadIdx.x % kWarpgroup;
  const auto release = [&](Barrier emptied) {
    if (thread % kWarp == 0) emptied.arrive();
  };
  SumOf<Element> sums[1][Tile::kColumns / 8][4] = {};
  for_each_tile(params, [&](Corner tile) {
    tile.row += group * kGroupRows;
    const PendingFactors<kGroupRows, Tile::kColumns, kWarpgroup> pending(params.epilogue, tile, thread);
    Barrier previous = ring.emptied();
    hold(sums[0]);
#pragma unroll 1
    for (int byte = 0; byte < params.depth_bytes; byte += kBoxBytes, ring.advance()) {
      const uint64_t a = describe_swizzled(ring.a() + group * kGroupRows * kBoxBytes),
                     b = describe_swizzled(ring.weight());
      ring.wait_until_filled();
      begin_products();
#pragma unroll
      for (int step = 0; step < kBoxBytes; step += kStepBytes) {
        start_product(Element{}, sums[0], a + step / 16, b + step / 16, step > 0 || byte > 0);
      }
      commit_products();
      wait_for_products<1>();
      if (byte > 0) release(previous);
      previous = ring.emptied();
    }
    // The first barrier keeps the last tile's factors until every warp has used them.
    sync_warpgroup(group);
    pending.publish(params.epilogue, factors, thread);
    sync_warpgroup(group);
    wait_for_products<0>();
    hold(sums[0]);
    release(previous);
    finish_warp(params.epilogue, factors, tile, Corner{thread / kWarp * 16, 0}, sums);
  });
}

template <class Element, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1) gemm_kernel(const __grid_constant__ Params<Tile> params) {
  extern __shared__ uint8_t unaligned[];
  uint8_t* const shared = unaligned + (0u - shared_address(unaligned)) % kSwizzleAlignment;
  const Ring<Tile> ring(shared_address(shared));
  if (threadIdx.x == 0) {
    Ring<Tile> place = ring;
    for (int stage = 0; stage < Tile::kStages; ++stage, place.advance()) {
      place.filled().initialize(1);
      place.emptied().initialize(Tile::kConsumers * kWarpgroup / kWarp);
    }
    publish_shared();
  }
  __syncthreads();

  // The exchange tells the compiler that the number is uniform.
  const int group = __shfl_sync(0xffffffffu, threadIdx.x / kWarpgroup, 0);
  if (group == Tile::kConsumers) {
    if constexpr (Tile::kMovesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x % kWarpgroup == 0) produce(params, ring);
  } else {
    if constexpr (Tile::kMovesRegisters) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    auto* const factors = reinterpret_cast<typename Tile::GroupFactors*>(shared + Tile::kFactorsOffset);
    consume<Element>(params, ring, factors[group], group);
  }
}

}  // namespace ck::gemm::sm90
