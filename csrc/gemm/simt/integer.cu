// INT8 and INT4 GEMM without mma.sync, with an exact int32 accumulator.
#include "gemm/simt/mainloop.cuh"

namespace ck::gemm::simt {
namespace {

using SmallTile = Tile<1, 1, 1, 4, 256>;
constexpr int kMaxSmallTileM = 64;

// A warp's operands for 16 bytes of K.
template <class Tile>
struct Fragments {
  TileFragment a[Tile::kFragsM];
  TileOperandA weight[Tile::kFragsN];

  CK_DEVICE void load(const SharedTile<Tile>& shared, int byte) {
#pragma unroll
    for (int i_m = 0; i_m < Tile::kFragsM; ++i_m) a[i_m] = shared.a_fragment(i_m, byte);
#pragma unroll
    for (int i_n = 0; i_n < Tile::kFragsN; ++i_n) weight[i_n] = shared.weight_fragment(i_n, byte);
  }
};

template <class Element, class Tile>
struct IntegerMma {
  int32_t acc[Tile::kFragsN][Tile::kFragsM][kTileAcc] = {};

  CK_DEVICE void load(int) const {}
  CK_DEVICE void store() const {}
  CK_DEVICE void finalize() const {}

  CK_DEVICE void multiply(const SharedTile<Tile>& shared) {
    if constexpr (CK_WMMA > 0) {
      // A step is too short to hide the latency of shared memory, so the next one's fragments are loaded first.
      Fragments<Tile> steps[2];
      steps[0].load(shared, 0);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (step + 1 < kSteps) steps[(step + 1) % 2].load(shared, (step + 1) * kTileSize);
        limit_hoisting();
        mma(steps[step % 2]);
        limit_hoisting();
      }
    } else {
#pragma unroll 1
      for (int step = 0; step < kSteps; ++step) {
        Fragments<Tile> fragments;
        fragments.load(shared, step * kTileSize);
        mma(fragments);
      }
    }
  }

 private:
  static constexpr int kSteps = Tile::kKBytes / kTileSize;

  CK_DEVICE void mma(const Fragments<Tile>& fragments) {
#pragma unroll
    for (int i = 0; i < Tile::kFragsN * Tile::kFragsM; ++i) {
      const int i_n = i / Tile::kFragsM, i_m = i % Tile::kFragsM;
      fragments.weight[i_n].mma(Element{}, acc[i_n][i_m], fragments.a[i_m]);
    }
  }
};

template <class Tile>
struct Params {
  Operands<Tile> operands;
  Epilogue epilogue;
};

template <class Element, class Tile>
__global__ void __launch_bounds__(Tile::kThreads) integer_kernel(const Params<Tile> params) {
  IntegerMma<Element, Tile> mma;
  gemm_tile(params.operands, params.epilogue, params.operands.scheduler[blockIdx.x], mma);
}

template <class Element>
struct Launch {
  static constexpr bool kIsInt8 = std::is_same_v<Element, int8_t>;

  View a, weight;
  Epilogue epilogue;

  Plan plan() const { return {"simt", kIsInt8 ? "int8_gemm_simt" : "int4_gemm_simt"}; }

  void operator()(Stream stream) const {
    a.rows() <= kMaxSmallTileM ? start<SmallTile>(stream) : start<LargeTile>(stream);
  }

  template <class Tile>
  void start(Stream stream) const {
    const Operands<Tile> operands{
        Rows::of(a), Rows::of(weight), static_cast<int>(a.columns()), {a.rows(), weight.rows()}};
    launch(integer_kernel<Element, Tile>, operands.scheduler.count(), Tile::kThreads, stream, {operands, epilogue});
  }
};

template <class Element>
void integer_gemm(Call& call) {
  const Tensor a = as_operand(call.tensor("a").dtype_is(DType::kInt8));
  require_no_overflow(a, a.columns() * (Launch<Element>::kIsInt8 ? 1 : 2));
  const Tensor given = call.tensor("weight").dtype_is(DType::kInt8), weight = as_operand(given);
  given.shape_is({weight.rows(), a.columns()});
  call.run(Launch<Element>{a, weight, read_epilogue(call, a.rows(), weight.rows(), true)});
}

const Binding kInt8Binding("int8_gemm_simt", integer_gemm<int8_t>);
const Binding kInt4Binding("int4_gemm_simt", integer_gemm<Nibbles<true>>);

}  // namespace
}  // namespace ck::gemm::simt
