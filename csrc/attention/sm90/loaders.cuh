// The two pipelines that load K and V for Hopper's attention kernel, by TMA bulk copies. There are no registers to
// spare for a producer warp, so the consumer warps take turns at issuing the loads.
#pragma once

#include "attention/kv_block_list.cuh"
#include "core/integer.h"
#include "core/sm90/mbarrier.cuh"
#include "core/sm90/wgmma.cuh"

namespace ck::attention {

using namespace ck::sm90;

constexpr int kWarpsPerWarpgroup = kWarpgroupSize / kWarpSize;

// As many as the registers allow.
__host__ __device__ constexpr int warpgroups_per_sm(int head_dim) {
  return head_dim == 256 ? 2 : head_dim == 64 ? 4 : 3;
}
__host__ __device__ constexpr int blocks_per_stage(int head_dim) { return head_dim == 256 ? 1 : 2; }

// Assigns the query blocks of dense attention to thread blocks. The last heads get fewer in each, so that the last wave
// fills more SMs and ends sooner.
struct DenseSchedule {
  int full_heads, last_warpgroups;
  int64_t thread_blocks;

  static DenseSchedule plan(int64_t heads, int64_t blocks, int warpgroups, int64_t num_sms) {
    const int64_t per_head = ceil_div(blocks, warpgroups),
                  wave_capacity = ceil_div(heads * per_head, num_sms) * num_sms;
    const int64_t full_heads = (wave_capacity - num_sms) / per_head;
    const auto count = [&](int last_warpgroups) {
      return full_heads * per_head + (heads - full_heads) * ceil_div(blocks, last_warpgroups);
    };
    int last_warpgroups = 1;
    while (count(last_warpgroups) > wave_capacity) ++last_warpgroups;
    return {static_cast<int>(full_heads), last_warpgroups, count(last_warpgroups)};
  }
};

struct Params {
  Problem problem;
  DenseSchedule schedule;
  uint32_t zero;  // which ptxas cannot know
};

template <int kHeadDim>
struct alignas(128) Stage {
  uint8_t keys[blocks_per_stage(kHeadDim)][kBlockBytes<kHeadDim>],
      values[blocks_per_stage(kHeadDim)][kBlockBytes<kHeadDim>];
  KeyBlockMeta meta[blocks_per_stage(kHeadDim)];
};

// The shuffle tells the compiler that it is warp-uniform.
CK_DEVICE uint32_t warp_index() { return __shfl_sync(0xffffffffu, threadIdx.x / kWarpSize, 0); }

CK_DEVICE Mbarrier barrier_at(const uint64_t& word) { return Mbarrier(smem_address(&word)); }

// Each warpgroup is a thread block, and loads the blocks of its own KV block list.
template <int kHeadDim_>
class SparseLoader {
 public:
  static constexpr int kHeadDim = kHeadDim_, kWarpgroups = 1, kStages = 2, kBlocks = blocks_per_stage(kHeadDim),
                       kBytes = kBlockBytes<kHeadDim>;
  // Blocks that are far apart have unlike scores, and would cost each other precision under one max.
  static constexpr int kBlocksPerStep = 1;
  static constexpr bool kIsDense = false;

  struct SharedStorage {
    uint8_t queries[kBytes];
    Stage<kHeadDim> stages[kStages];
    uint64_t full[kStages];
    KvBlockList block_list;
  };

  const int head, block;

  CK_DEVICE SparseLoader(const Params& params, SharedStorage& shared)
      : head(blockIdx.x / params.problem.queries.count),
        block(blockIdx.x % params.problem.queries.count),
        problem_(params.problem),
        shared_(shared) {
    if (threadIdx.x == 0) {
      barrier_at(shared.full[0]).initialize(kWarpsPerWarpgroup),
          barrier_at(shared.full[1]).initialize(kWarpsPerWarpgroup);
      fence_async_proxy();
    }
    selected_ = shared.block_list.build(problem_, head, block, 0);
    issue_load(0);
  }

  CK_DEVICE bool has_block() const { return true; }
  CK_DEVICE int kv_count() const { return selected_ + problem_.extra.count; }
  CK_DEVICE bool is_extra(int kv_index) const { return kv_index >= selected_; }
  CK_DEVICE uint8_t* queries() const { return shared_.queries; }
  CK_DEVICE void sync() const { __syncthreads(); }
  CK_DEVICE void consumer_release(int) const {}

  CK_DEVICE const Stage<kHeadDim>& consumer_wait(uint32_t step) const {
    barrier_at(shared_.full[step % kStages]).wait(step / kStages % 2);
    return shared_.stages[step % kStages];
  }

  CK_DEVICE void prefetch(int step) const {
    // Every warp is then done with the other stage.
    __syncthreads();
    if (const uint32_t next = (step + 1) * kBlocks; next % KvBlockList::kWindow == 0)
      shared_.block_list.build(problem_, head, block, next);
    issue_load(step + 1);
  }

 private:
  // Each warp loads K or V of one block.
  CK_DEVICE void issue_load(uint32_t step) const {
    if (step * kBlocks >= kv_count()) return;
    const int slot = warp_ / 2, kv_index = step * kBlocks + slot;
    const Mbarrier full = barrier_at(shared_.full[step % kStages]);
    if (slot >= kBlocks || kv_index >= kv_count()) {
      if (elect_one_sync()) full.arrive();
      return;
    }
    const auto source = KvBlockPointers<kHeadDim>::of(is_extra(kv_index) ? problem_.extra : problem_.keys,
                                                      shared_.block_list.at(kv_index));
    const Stage<kHeadDim>& stage = shared_.stages[step % kStages];
    if (!elect_one_sync()) return;
    if (warp_ % 2) {
      full.arrive_expect_tx(kBytes);
      full.bulk_copy(smem_address(stage.values[slot]), source.values, kBytes);
    } else {
      full.arrive_expect_tx(kBytes + sizeof(KeyBlockMeta));
      full.bulk_copy(smem_address(stage.keys[slot]), source.keys, kBytes);
      full.bulk_copy(smem_address(&stage.meta[slot]), source.meta, sizeof(KeyBlockMeta));
    }
  }

  const uint32_t warp_ = warp_index();
  const Problem& problem_;
  SharedStorage& shared_;
  int selected_;
};

// Warpgroups share each load, since a load for each would exceed L2's bandwidth. They may drift kStages -
// kPrefetchDistance steps apart.
template <int kHeadDim_>
class DenseLoader {
 public:
  static constexpr int kHeadDim = kHeadDim_, kWarpgroups = warpgroups_per_sm(kHeadDim), kStages = 5,
                       kPrefetchDistance = 2;
  static constexpr int kBlocks = blocks_per_stage(kHeadDim), kBlocksPerStep = kBlocks, kBytes = kBlockBytes<kHeadDim>;
  static constexpr bool kIsDense = true;

  struct SharedStorage {
    uint8_t queries[kWarpgroups][kBytes];
    Stage<kHeadDim> stages[kStages];
    uint64_t full[kStages], empty[kStages];
  };

  int head, block;

  CK_DEVICE DenseLoader(const Params& params, SharedStorage& shared) : problem_(params.problem), shared_(shared) {
    const int blocks = problem_.queries.count,
              full_count = params.schedule.full_heads * ((blocks + kWarpgroups - 1) / kWarpgroups);
    const bool is_last = blockIdx.x >= full_count;
    const int warpgroups = is_last ? params.schedule.last_warpgroups : kWarpgroups,
              per_head = (blocks + warpgroups - 1) / warpgroups;
    const int index = blockIdx.x - (is_last ? full_count : 0),
              first = problem_.in_launch_order(index % per_head, per_head) * warpgroups,
              active = min(warpgroups, blocks - first);
    active_ = active;
    head = index / per_head + (is_last ? params.schedule.full_heads : 0);
    first_key_block_ = problem_.first_key_block(head);
    kv_count_ = problem_.key_blocks_reached(head, first + active - 1);
    block = warpgroup() < active ? first + warpgroup() : -1;
    if (threadIdx.x == 0) {
      for (int stage = 0; stage < kStages; ++stage) {
        barrier_at(shared.full[stage]).initialize(1),
            barrier_at(shared.empty[stage]).initialize(active * kWarpgroupSize);
      }
      fence_async_proxy();
    }
    __syncthreads();
    if (warp_ < kPrefetchDistance) issue_load(warp_);
  }

  CK_DEVICE bool has_block() const { return block >= 0; }
  CK_DEVICE int kv_count() const { return kv_count_; }
  CK_DEVICE bool is_extra(int) const { return false; }
  CK_DEVICE uint8_t* queries() const { return shared_.queries[warpgroup()]; }
  CK_DEVICE void sync() const { sync_warpgroup(warpgroup()); }

  CK_DEVICE const Stage<kHeadDim>& consumer_wait(uint32_t step) const {
    barrier_at(shared_.full[step % kStages]).wait(step / kStages % 2);
    return shared_.stages[step % kStages];
  }

  CK_DEVICE void prefetch(uint32_t step) {
    if (step != next_turn_) return;
    next_turn_ += active_ * kWarpsPerWarpgroup;
    issue_load(step + kPrefetchDistance);
  }

  // Every lane has read the metadata, so every lane arrives at the empty barrier.
  CK_DEVICE void consumer_release(uint32_t step) const { barrier_at(shared_.empty[step % kStages]).arrive(); }

 private:
  CK_DEVICE int warpgroup() const { return warp_ / kWarpsPerWarpgroup; }

  CK_DEVICE void issue_load(uint32_t step) const {
    const int first = step * kBlocks, count = min(kBlocks, kv_count() - first);
    if (count <= 0) return;
    const auto source = KvBlockPointers<kHeadDim>::of(problem_.keys, first_key_block_ + first);
    const Mbarrier full = barrier_at(shared_.full[step % kStages]);
    const Stage<kHeadDim>& stage = shared_.stages[step % kStages];
    barrier_at(shared_.empty[step % kStages]).wait((step / kStages + 1) % 2);
    if (!elect_one_sync()) return;
    full.arrive_expect_tx(count * (2 * kBytes + sizeof(KeyBlockMeta)));
    full.bulk_copy(smem_address(stage.keys), source.keys, count * kBytes);
    full.bulk_copy(smem_address(stage.meta), source.meta, count * sizeof(KeyBlockMeta));
    full.bulk_copy(smem_address(stage.values), source.values, count * kBytes);
  }

  const Problem& problem_;
  SharedStorage& shared_;
  int active_, first_key_block_, kv_count_;
  const uint32_t warp_ = warp_index();
  uint32_t next_turn_ = warp_;
};

}  // namespace ck::attention
