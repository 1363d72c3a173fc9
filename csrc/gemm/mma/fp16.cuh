// Float16 GEMM with float16 accumulation, for a matrix or for the patches of a convolution.
#pragma once

#include "gemm/arguments.h"
#include "gemm/mma/mainloop.cuh"

namespace ck::gemm {

// Eight warps of 64 x 64 to a multiprocessor, in one block or two.
template <int kColumns>
struct Fp16Tile : Tile<128, kColumns, 2, kColumns / 64, 64, 3, 256 / kColumns> {
  static constexpr bool kPrefetchesWeight = kHasCpAsync;  // Turing needs those registers to stage its copies
  // A run of 512 products has a relative error near 0.001, and ending it takes about one instruction for each mma.
  static constexpr int kRunBytes = 512 * sizeof(Float16);
};

// The tensor cores sum only short runs, which bounds the error and the range for any K. Float32 totals would not fit
// into the registers. So a total is a bfloat16, and what that leaves over starts the next run.
template <class Tile>
class Fp16Mma {
 public:
  static constexpr int kExtraStageBytes = 0;
  static constexpr bool kPrefetchesEpilogue = false;
  static constexpr bool kInterleavesColumns = kHasCpAsync;  // Turing would spill
  using Step = Fragments<Tile>;

  float acc[Tile::kFragsM][Tile::kFragsN][4];

  CK_DEVICE void issue(uint32_t) const {}

  CK_DEVICE void mma(const Step& step) {
#pragma unroll
    for (int i = 0; i < Tile::kFragsM; ++i) {
#pragma unroll
      for (int iter = 0; iter < Tile::kFragsN; ++iter) {
        const int j = i % 2 ? Tile::kFragsN - 1 - iter : iter;
        step.mma(Float16{}, runs_[i][j], i, j);
      }
    }
  }

  CK_DEVICE void end_run() {
    for_each_sum([&](int i, int j, int half, float2 sum) {
      // Truncating takes one instruction on every card.
      totals_[i][j][half] = __byte_perm(__float_as_uint(sum.x), __float_as_uint(sum.y), 0x7632);
      const float2 total = Format<BFloat16>::to_floats(totals_[i][j][half]);
      // The comparison keeps an infinity from becoming NaN.
      runs_[i][j][half] = Format<Float16>::from_floats(sum.x == total.x ? 0.0f : sum.x - total.x,
                                                       sum.y == total.y ? 0.0f : sum.y - total.y);
    });
  }

  CK_DEVICE void finalize(TileCoord) {
    for_each_sum(
        [&](int i, int j, int half, float2 sum) { acc[i][j][2 * half] = sum.x, acc[i][j][2 * half + 1] = sum.y; });
  }

 private:
  template <class Body>
  CK_DEVICE void for_each_sum(Body body) {
#pragma unroll
    for (int pair = 0; pair < Tile::kFragsM * Tile::kFragsN * 2; ++pair) {
      const int i = pair / 2 / Tile::kFragsN, j = pair / 2 % Tile::kFragsN, half = pair % 2;
      const float2 total = Format<BFloat16>::to_floats(totals_[i][j][half]);
      const float2 run = Format<Float16>::to_floats(runs_[i][j][half]);
      body(i, j, half, make_float2(total.x + run.x, total.y + run.y));
    }
  }

  uint32_t runs_[Tile::kFragsM][Tile::kFragsN][2] = {}, totals_[Tile::kFragsM][Tile::kFragsN][2] = {};
};

template <class Tile, class A>
struct Fp16Params {
  Operands<Tile, A> operands;
  Epilogue epilogue;
};

template <class Tile, class A>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kMinBlocksPerSm) fp16_kernel(const Fp16Params<Tile, A> params) {
  Fp16Mma<Tile> warp_mma;
  gemm_tile(params.operands, params.epilogue, params.operands.scheduler[blockIdx.x], warp_mma);
}

template <class Tile, class A>
struct Fp16Launch {
  const char* name;
  A a;
  View weight;
  Epilogue epilogue;

  Plan plan() const { return {"mma", name}; }

  void operator()(Stream stream) const {
    const auto k_bytes = static_cast<int>(row_bytes(weight));
    const Operands<Tile, A> operands{a, Operand::plain(weight), k_bytes,
                                     schedule_tiles<Tile>(epilogue.m, epilogue.n, k_bytes)};
    launch_tiles<Tile, Fp16Mma<Tile>>(fp16_kernel<Tile, A>, operands.scheduler.count(), stream, {operands, epilogue});
  }
};

// Reads the tile and the epilogue, and runs the kernel.
template <class A>
void run_fp16(Call& call, const char* name, const A& a, const View& weight) {
  dispatch_tile<Fp16Tile<128>, Fp16Tile<256>>(call, [&](auto tile) {
    call.run(Fp16Launch<decltype(tile), A>{name, a, weight, read_epilogue(call, a.rows, weight.rows(), false)});
  });
}

}  // namespace ck::gemm
