// Hopper's mbarriers, and the TMA loads that complete on them.
#pragma once

#include "core/cp_async.cuh"
#include "core/sm90/tensor_map.h"

namespace ck::sm90 {

// Makes this thread's writes to shared memory, mbarriers too, visible to the async proxy: TMA and wgmma.
CK_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Among the 128 threads of one warpgroup. Barrier 0 is that of __syncthreads.
CK_DEVICE void sync_warpgroup(int warpgroup) { asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory"); }

// True in one lane of a whole warp. Unlike a test of the lane index, this keeps the work in uniform registers.
CK_DEVICE bool elect_one_sync() {
  uint32_t elected;
  asm volatile("{ .reg .pred won; elect.sync _|won, 0xffffffff; selp.u32 %0, 1, 0, won; }" : "=r"(elected));
  return elected;
}

class Mbarrier {
 public:
  static constexpr int kBytes = 8;

  CK_DEVICE explicit Mbarrier(uint32_t address) : address_(address) {}

  CK_DEVICE void initialize(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_), "r"(arrivals) : "memory");
  }

  // Until the phase of this parity is complete. A new barrier counts as having completed one of parity 1.
  CK_DEVICE void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra AGAIN; }" ::"r"(address_),
        "r"(parity)
        : "memory");
  }

  CK_DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_) : "memory"); }

  CK_DEVICE void arrive_expect_tx(uint32_t bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_), "r"(bytes) : "memory");
  }

  // A multiple of 16 bytes, between addresses that are such multiples.
  CK_DEVICE void bulk_copy(uint32_t target, const void* source, uint32_t bytes) const {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
        "l"(source), "r"(bytes), "r"(address_)
        : "memory");
  }

  // The tensor map's box at these coordinates. What is out of bounds reads as zero, and its bytes count too.
  CK_DEVICE void tma_load(uint32_t target, const TensorMap& map, int row, int byte) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];" ::"r"(
            target),
        "l"(&map), "r"(address_), "r"(byte), "r"(row)
        : "memory");
  }

  CK_DEVICE void tma_load_interleaved(uint32_t target, const TensorMap& map, int row, int byte) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, 0, 0, 0, %4}], [%2];" ::"r"(target),
        "l"(&map), "r"(address_), "r"(byte), "r"(row / 32)
        : "memory");
  }
  CK_DEVICE void tma_load(uint32_t target, const TensorMap& map, int batch, int head, int row, int byte) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(target),
        "l"(&map), "r"(address_), "r"(byte), "r"(row), "r"(head), "r"(batch)
        : "memory");
  }

 private:
  uint32_t address_;
};

}  // namespace ck::sm90
