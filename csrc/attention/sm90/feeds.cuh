// The two ways in which queries, keys and values reach Hopper's attention kernel. There are no registers to spare for
// a warp that only copies, so the warps that compute take turns at it.
#pragma once

#include "attention/itinerary.cuh"
#include "core/integer.h"
#include "core/sm90/barrier.cuh"
#include "core/sm90/wgmma.cuh"

namespace ck::attention {

using namespace ck::sm90;

constexpr int kGroupWarps = kWarpgroup / kWarp;

// On a multiprocessor.
__host__ __device__ constexpr int groups_that_fit(int dim) { return dim == 256 ? 2 : 3; }
__host__ __device__ constexpr int blocks_in_step(int dim) { return dim == 256 ? 1 : 2; }

// How dense attention deals its blocks of queries to thread blocks. The last heads get fewer in each, so that the last
// wave fills more multiprocessors and ends sooner.
struct Sharing {
  int full_heads, last_groups;
  int64_t thread_blocks;

  static Sharing plan(int64_t heads, int64_t blocks, int groups, int64_t multiprocessors) {
    const int64_t per_head = ceil_div(blocks, groups),
                  room = ceil_div(heads * per_head, multiprocessors) * multiprocessors;
    const int64_t full_heads = (room - multiprocessors) / per_head;
    const auto count = [&](int last_groups) {
      return full_heads * per_head + (heads - full_heads) * ceil_div(blocks, last_groups);
    };
    int last_groups = 1;
    while (count(last_groups) > room) ++last_groups;
    return {static_cast<int>(full_heads), last_groups, count(last_groups)};
  }
};

struct Params {
  Problem problem;
  Sharing sharing;
  uint32_t zero;  // which the assembler cannot know
};

template <int kDim>
struct alignas(128) Stage {
  uint8_t keys[blocks_in_step(kDim)][kBlockBytes<kDim>], values[blocks_in_step(kDim)][kBlockBytes<kDim>];
  BlockFacts facts[blocks_in_step(kDim)];
};

// The shuffle tells the compiler that the lanes agree on it.
CK_DEVICE uint32_t own_warp() { return __shfl_sync(0xffffffffu, threadIdx.x / kWarp, 0); }

CK_DEVICE Barrier barrier_at(const uint64_t& word) { return Barrier(shared_address(&word)); }

// Each warpgroup is a thread block, and copies what its own itinerary has.
template <int kWidth>
class OwnFeed {
 public:
  static constexpr int kDim = kWidth, kGroups = 1, kStages = 2, kBlocks = blocks_in_step(kDim),
                       kBytes = kBlockBytes<kDim>;

  struct Shared {
    uint8_t queries[kBytes];
    Stage<kDim> stages[kStages];
    uint64_t filled[kStages];
    Itinerary itinerary;
  };

  const int head, block;

  CK_DEVICE OwnFeed(const Params& params, Shared& shared)
      : head(blockIdx.x / params.problem.queries.count),
        block(blockIdx.x % params.problem.queries.count),
        problem_(params.problem),
        shared_(shared) {
    if (threadIdx.x == 0) {
      barrier_at(shared.filled[0]).initialize(kGroupWarps), barrier_at(shared.filled[1]).initialize(kGroupWarps);
      publish_shared();
    }
    chosen_ = shared.itinerary.list(problem_, head, block, 0);
    request(0);
  }

  CK_DEVICE bool has_block() const { return true; }
  CK_DEVICE int visits() const { return chosen_ + problem_.extra.count; }
  CK_DEVICE bool is_extra(int visit) const { return visit >= chosen_; }
  CK_DEVICE uint8_t* queries() const { return shared_.queries; }
  CK_DEVICE void sync_group() const { __syncthreads(); }
  CK_DEVICE void release(int) const {}

  CK_DEVICE const Stage<kDim>& wait_for(uint32_t step) const {
    barrier_at(shared_.filled[step % kStages]).wait(step / kStages % 2);
    return shared_.stages[step % kStages];
  }

  CK_DEVICE void request_ahead(int step) const {
    // Every warp is then done with the other stage.
    __syncthreads();
    if (const uint32_t next = (step + 1) * kBlocks; next % Itinerary::kWindow == 0)
      shared_.itinerary.list(problem_, head, block, next);
    request(step + 1);
  }

 private:
  // Each warp copies the keys or the values of one block.
  CK_DEVICE void request(uint32_t step) const {
    if (step * kBlocks >= visits()) return;
    const int own = warp_ / 2, visit = step * kBlocks + own;
    const Barrier filled = barrier_at(shared_.filled[step % kStages]);
    if (own >= kBlocks || visit >= visits()) {
      if (is_elected()) filled.arrive();
      return;
    }
    const auto source = Source<kDim>::of(is_extra(visit) ? problem_.extra : problem_.keys, shared_.itinerary.at(visit));
    const Stage<kDim>& stage = shared_.stages[step % kStages];
    if (!is_elected()) return;
    if (warp_ % 2) {
      filled.arrive_expecting(kBytes);
      filled.copy(shared_address(stage.values[own]), source.values, kBytes);
    } else {
      filled.arrive_expecting(kBytes + sizeof(BlockFacts));
      filled.copy(shared_address(stage.keys[own]), source.keys, kBytes);
      filled.copy(shared_address(&stage.facts[own]), source.facts, sizeof(BlockFacts));
    }
  }

  const uint32_t warp_ = own_warp();
  const Problem& problem_;
  Shared& shared_;
  int chosen_;
};

// For dense attention, where a copy for each warpgroup would be more than the L2 cache can deliver. The warpgroups may
// drift kStages - kAhead steps apart.
template <int kWidth>
class SharedFeed {
 public:
  static constexpr int kDim = kWidth, kGroups = groups_that_fit(kDim), kStages = 4, kAhead = 2;
  static constexpr int kBlocks = blocks_in_step(kDim), kBytes = kBlockBytes<kDim>;

  struct Shared {
    uint8_t queries[kGroups][kBytes];
    Stage<kDim> stages[kStages];
    uint64_t filled[kStages], emptied[kStages];
  };

  int head, block;

  CK_DEVICE SharedFeed(const Params& params, Shared& shared) : problem_(params.problem), shared_(shared) {
    const int blocks = problem_.queries.count,
              full_count = params.sharing.full_heads * ((blocks + kGroups - 1) / kGroups);
    const bool is_last = blockIdx.x >= full_count;
    const int groups = is_last ? params.sharing.last_groups : kGroups, per_head = (blocks + groups - 1) / groups;
    const int index = blockIdx.x - (is_last ? full_count : 0), first = index % per_head * groups,
              active = min(groups, blocks - first);
    active_ = active;
    head = index / per_head + (is_last ? params.sharing.full_heads : 0);
    first_key_block_ = problem_.first_key_block(head);
    block = group() < active ? first + group() : -1;
    if (threadIdx.x == 0) {
      for (int stage = 0; stage < kStages; ++stage) {
        barrier_at(shared.filled[stage]).initialize(1),
            barrier_at(shared.emptied[stage]).initialize(active * kWarpgroup);
      }
      publish_shared();
    }
    __syncthreads();
    if (warp_ < kAhead) request(warp_);
  }

  CK_DEVICE bool has_block() const { return block >= 0; }
  CK_DEVICE int visits() const { return problem_.keys.count; }
  CK_DEVICE bool is_extra(int) const { return false; }
  CK_DEVICE uint8_t* queries() const { return shared_.queries[group()]; }
  CK_DEVICE void sync_group() const { sync_warpgroup(group()); }

  CK_DEVICE const Stage<kDim>& wait_for(uint32_t step) const {
    barrier_at(shared_.filled[step % kStages]).wait(step / kStages % 2);
    return shared_.stages[step % kStages];
  }

  CK_DEVICE void request_ahead(uint32_t step) {
    if (step != own_request_) return;
    own_request_ += active_ * kGroupWarps;
    request(step + kAhead);
  }

  // Every lane has read the facts, so every lane arrives.
  CK_DEVICE void release(uint32_t step) const { barrier_at(shared_.emptied[step % kStages]).arrive(); }

 private:
  CK_DEVICE int group() const { return warp_ / kGroupWarps; }

  CK_DEVICE void request(uint32_t step) const {
    const int first = step * kBlocks, count = min(kBlocks, visits() - first);
    if (count <= 0) return;
    const auto source = Source<kDim>::of(problem_.keys, first_key_block_ + first);
    const Barrier filled = barrier_at(shared_.filled[step % kStages]);
    const Stage<kDim>& stage = shared_.stages[step % kStages];
    barrier_at(shared_.emptied[step % kStages]).wait((step / kStages + 1) % 2);
    if (!is_elected()) return;
    filled.arrive_expecting(count * (2 * kBytes + sizeof(BlockFacts)));
    filled.copy(shared_address(stage.keys), source.keys, count * kBytes);
    filled.copy(shared_address(stage.facts), source.facts, count * sizeof(BlockFacts));
    filled.copy(shared_address(stage.values), source.values, count * kBytes);
  }

  const Problem& problem_;
  Shared& shared_;
  int active_, first_key_block_;
  const uint32_t warp_ = own_warp();
  uint32_t own_request_ = warp_;
};

}  // namespace ck::attention
