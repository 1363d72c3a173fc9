// Two ways in which a block's share of a cache reaches shared memory, a chunk for each turn.
#pragma once

#include "core/half_attention.cuh"
#include "decoding/problem.cuh"

namespace ck::decoding {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;

// Slots past the share become zeros: they may hold NaN, which a weight of zero would not remove.
template <int kDim, class T, int kKeys, int kPitch>
CK_DEVICE void request_slots(T (&target)[kKeys][kPitch], const Share& share, const Heads& cache, int start) {
  constexpr int kLanes = kDim / kVectorWidth<T>, kAtOnce = kThreads / kLanes;
  const int channel = threadIdx.x % kLanes * kVectorWidth<T>;
  const T* const first = share.first_slot<T>(cache);
#pragma unroll
  for (int pass = 0; pass < kKeys; pass += kAtOnce) {
    const int row = pass + threadIdx.x / kLanes;
    const bool exists = start + row < share.end && channel < share.problem.parts.channels;
    stream_async(shared_address(&target[row][channel]),
                 exists ? first + (start + row) * cache.row_stride + channel : first, exists);
  }
}

template <int kChannels>
struct FloatFeed {
  static constexpr int kDim = kChannels, kKeys = KeyChunk<kDim>::kKeys;
  static constexpr bool kHasCodes = false;

  KeyChunk<kDim> chunks[2];

  CK_DEVICE void open(const Share& share) { request(share, share.begin); }

  CK_DEVICE const KeyChunk<kDim>& take(const Share& share, int start) {
    wait_for_copies<0>();
    __syncthreads();
    request(share, start + kKeys);
    return chunk_of(start);
  }

 private:
  CK_DEVICE KeyChunk<kDim>& chunk_of(unsigned start) { return chunks[start / kKeys % 2]; }

  CK_DEVICE void request(const Share& share, int start) {
    if (start >= share.end) return;
    request_slots<kDim>(chunk_of(start).keys, share, share.problem.k, start);
    request_slots<kDim>(chunk_of(start).values, share, share.problem.v, start);
    commit_copies();
  }
};

// Gives bfloat16. The keys stay codes, which that holds exactly: decoded, a large middle would swallow their steps.
struct CodeFeed {
  static constexpr int kDim = kMaxChannels, kKeys = KeyChunk<kDim>::kKeys, kRun = Heads::kRun, kStages = 3;
  static constexpr bool kHasCodes = true;

  KeyChunk<kDim> chunk;
  struct Stage {
    __align__(16) int8_t keys[kKeys][kDim], values[kKeys][kDim];
  } stages[kStages];

  CK_DEVICE void open(const Share& share) {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) request(share, share.begin + stage * kKeys);
  }

  CK_DEVICE const KeyChunk<kDim>& take(const Share& share, int start) {
    const int channel = threadIdx.x % kWarp * kRun;
    const Grid grid = Grid::load(share.grid(share.problem.v_grids, start) + channel, kDim);
    const Stage& stage = stage_of(start);
    wait_for_copies<kStages - 1>();
    __syncthreads();
#pragma unroll 2
    for (int pass = 0; pass < kKeys; pass += kWarps) {
      const int row = pass + threadIdx.x / kWarp;
      const auto key = Pack<int8_t, kRun>::load(&stage.keys[row][channel]);
      store(&chunk.keys[row][channel], make_floats<kRun>([&](int i) { return code_at(key, i); }));
      store(&chunk.values[row][channel], grid.decode(Pack<int8_t, kRun>::load(&stage.values[row][channel])));
    }
    __syncthreads();
    request(share, start + kStages * kKeys);
    return chunk;
  }

 private:
  CK_DEVICE Stage& stage_of(unsigned start) { return stages[start / kKeys % kStages]; }

  static CK_DEVICE void store(uint16_t* target, const Floats<kRun>& values) {
    store_floats(reinterpret_cast<BFloat16*>(target), values);
  }

  // Commits also past the end, so that the count of pending groups tells which have landed.
  CK_DEVICE void request(const Share& share, int start) {
    if (start < share.end) {
      request_slots<kDim>(stage_of(start).keys, share, share.problem.k, start);
      request_slots<kDim>(stage_of(start).values, share, share.problem.v, start);
    }
    commit_copies();
  }
};

}  // namespace ck::decoding
