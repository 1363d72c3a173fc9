// Hopper's barriers in shared memory, and the copies of tiles that complete on them.
#pragma once

#include "core/async_copy.cuh"
#include "gemm/sm90/tensor_map.h"

namespace ck::gemm::sm90 {

CK_DEVICE uint32_t rank_in_cluster() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Also makes the barriers that were initialized before it visible to the cluster and to the copy engine.
CK_DEVICE void sync_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;"
      "barrier.cluster.arrive.aligned;"
      "barrier.cluster.wait.aligned;" ::
          : "memory");
}

// Among the 128 threads of one warpgroup. Barrier 0 is that of __syncthreads.
CK_DEVICE void sync_warpgroup(int warpgroup) { asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory"); }

class Barrier {
 public:
  static constexpr int kBytes = 8;

  CK_DEVICE explicit Barrier(uint32_t address) : address_(address) {}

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

  // At this barrier's twin in a block of the cluster.
  CK_DEVICE void arrive_in(uint32_t rank) const {
    asm volatile(
        "{ .reg .b32 twin;\n"
        "mapa.shared::cluster.u32 twin, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address_),
        "r"(rank)
        : "memory");
  }

  CK_DEVICE void arrive_expecting(uint32_t bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_), "r"(bytes) : "memory");
  }

  // The map's box at that place. What lies past the matrix reads as zero, and its bytes count too.
  CK_DEVICE void copy_box(uint32_t target, const TensorMap& map, int row, int byte) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];" ::"r"(
            target),
        "l"(&map), "r"(address_), "r"(byte), "r"(row)
        : "memory");
  }

  // To the same addresses in both blocks of a cluster.
  CK_DEVICE void copy_box_to_both(uint32_t target, const TensorMap& map, int row, int byte) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(target),
        "l"(&map), "r"(address_), "r"(byte), "r"(row), "h"(uint16_t{0b11})
        : "memory");
  }

 private:
  uint32_t address_;
};

}  // namespace ck::gemm::sm90
