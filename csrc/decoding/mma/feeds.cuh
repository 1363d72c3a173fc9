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
struct TwoChunks {
  static constexpr int kDim = kChannels, kKeys = KeyChunk<kDim>::kKeys;

  static CK_DEVICE KeyChunk<kDim>& chunk_of(unsigned start) {
    __shared__ KeyChunk<kDim> chunks[2];
    return chunks[start / kKeys % 2];
  }
};

template <int kChannels>
struct FloatFeed : TwoChunks<kChannels> {
  using TwoChunks<kChannels>::kDim;
  using TwoChunks<kChannels>::kKeys;
  using TwoChunks<kChannels>::chunk_of;
  static constexpr bool kHasCodes = false;

  CK_DEVICE void open(const Share& share) { request(share, share.begin); }

  // Both chunks are in flight while it waits.
  CK_DEVICE const KeyChunk<kDim>& take(const Share& share, int start) {
    __syncthreads();
    request(share, start + kKeys);
    wait_for_copies<1>();
    __syncthreads();
    return chunk_of(start);
  }

 private:
  // Commits also past the end, so that the count of pending groups tells which have landed.
  CK_DEVICE void request(const Share& share, int start) {
    if (start < share.end) {
      request_slots<kDim>(chunk_of(start).keys, share, share.problem.k, start);
      request_slots<kDim>(chunk_of(start).values, share, share.problem.v, start);
    }
    commit_copies();
  }
};

// Gives the codes of one page as bfloat16, which holds them exactly. Decoded, a large middle would swallow their steps.
class CodeFeed : public TwoChunks<kMaxChannels> {
 public:
  static constexpr bool kHasCodes = true;

  CK_DEVICE void open(const Share& share) {
    if (share.begin >= share.end) return;
    keys_.open(share, share.problem.k), values_.open(share, share.problem.v);
    load(share, share.begin);
#pragma unroll
    for (int ahead = 1; ahead < kAhead; ++ahead) prefetch(share, share.begin + ahead * kKeys, ahead - 1);
    if (threadIdx.x < kWarp) {
      prefetch_line(share.grid(share.problem.k_grids, share.begin) + threadIdx.x * 16);
      prefetch_line(share.grid(share.problem.v_grids, share.begin) + threadIdx.x * 16);
    }
  }

  // A warp that is done with one chunk widens its share of the next, while others may still read the former.
  CK_DEVICE const KeyChunk<kDim>& take(const Share& share, int start) {
    keys_.widen(chunk_of(start).keys), values_.widen(chunk_of(start).values);
    prefetch(share, start + kAhead * kKeys, kAhead - 1);
    load(share, start + kKeys);
    __syncthreads();
    return chunk_of(start);
  }

 private:
  // Registers hold the next chunk, and the L2 cache those up to this far.
  static constexpr int kAhead = 4, kRun = Heads::kRun, kOwn = kKeys / kWarps;

  // A run of some neighbouring rows.
  struct Codes {
    const int8_t* next;
    Pack<int8_t, kRun> runs[kOwn];

    static CK_DEVICE int row() { return threadIdx.x / kWarp * kOwn; }
    static CK_DEVICE int channel() { return threadIdx.x % kWarp * kRun; }

    CK_DEVICE void open(const Share& share, const Heads& cache) {
      next = share.first_slot<int8_t>(cache) + int64_t{share.begin + row()} * kDim + channel();
    }

    CK_DEVICE void load() {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) runs[i] = Pack<int8_t, kRun>::load(next + i * kDim);
      next += kKeys * kDim;
    }

    CK_DEVICE void prefetch(int chunks) const { prefetch_line(next + chunks * kKeys * kDim + channel() * (kOwn - 1)); }

    CK_DEVICE void widen(uint16_t (&target)[kKeys][KeyChunk<kDim>::kPitch]) const {
#pragma unroll
      for (int i = 0; i < kOwn; ++i)
        as_bfloat16(runs[i]).store(reinterpret_cast<BFloat16*>(&target[row() + i][channel()]));
    }
  } keys_, values_;

  static CK_DEVICE Pack<BFloat16, kRun> as_bfloat16(const Pack<int8_t, kRun>& codes) {
#if CK_CUDA_ARCH >= 800
    // Below the byte 0x43, seven bits count on from 128, and the sign bit alone makes that 256.
    Pack<BFloat16, kRun> pairs;
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) {
      const uint32_t both = __byte_perm(codes.words[i / 2], 0x43, i % 2 ? 0x4342 : 0x4140);
      asm("fma.rn.bf16x2 %0, %1, %2, %3;"
          : "=r"(pairs.words[i])
          : "r"(both & 0x43804380), "r"(0xbf80bf80), "r"(both & 0x437f437f));
    }
    return pairs;
#else
    return Pack<BFloat16, kRun>::encode(make_floats<kRun>([&](int i) { return code_at(codes, i); }));
#endif
  }

  // Slots past the share lie in its page, and are finite.
  CK_DEVICE void load(const Share& share, int start) {
    if (start < share.end) keys_.load(), values_.load();
  }

  CK_DEVICE void prefetch(const Share& share, int start, int chunks) const {
    if (start < share.end) keys_.prefetch(chunks), values_.prefetch(chunks);
  }
};

}  // namespace ck::decoding
