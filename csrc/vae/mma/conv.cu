// Convolution as an implicit GEMM with float16 accumulation. A row of the left operand is the patch of one output
// pixel.
#include "core/divide.cuh"
#include "gemm/mma/fp16.cuh"
#include "vae/pixels.cuh"

namespace ck::vae {
namespace {

constexpr int kChunkChannels = gemm::kChunkBytes / sizeof(Float16);

// Turns an index over four axes, the innermost first, into an offset in chunks of 16 bytes.
struct ChunkLayout {
  FastDivmod extents[3];
  uint32_t strides[4];

  CK_DEVICE uint32_t offset(uint32_t index) const {
    uint32_t sum = 0;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) sum += extents[axis].divmod(index) * strides[axis];
    return sum + index * strides[3];
  }
};

template <class Tile, int kRows>
class PatchLoader;

struct Patches {
  template <class Tile, int kRows>
  using Loader = PatchLoader<Tile, kRows>;

  const uint4* data;
  int rows;
  ChunkLayout corners, within;  // where each patch starts, and where each of its chunks lies from there
};

// As gemm::OperandLoader. Rows past the end repeat the last, and the epilogue drops them.
template <class Tile, int kRows>
class PatchLoader {
 public:
  CK_DEVICE PatchLoader(const Patches& patches, int first_row, uint32_t smem_offset)
      : patches_(patches), chunk_(threadIdx.x % Tile::kChunksInRow) {
    const int row = threadIdx.x / Tile::kChunksInRow;
    target_ = smem_offset + Tile::offset(row, chunk_);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      corners_[i] = patches.corners.offset(min(first_row + row + i * kRowsPerPass, patches.rows - 1));
    }
  }

  CK_DEVICE void issue(uint32_t stage, bool in_row) {
    const uint32_t within = patches_.within.offset(chunk_);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const uint4* const source = patches_.data + (corners_[i] + within);
      if constexpr (gemm::kHasCpAsync) {
        cp_async(target(stage, i), source, in_row);
      } else {
        staged_[i] = in_row ? __ldg(source) : uint4{};
      }
    }
    chunk_ += Tile::kChunksInRow;
  }

  CK_DEVICE void commit_stage(uint32_t stage) const {
#pragma unroll
    for (int i = 0; i < kChunks * !gemm::kHasCpAsync; ++i) {
      *static_cast<uint4*>(__cvta_shared_to_generic(target(stage, i))) = staged_[i];
    }
  }

 private:
  static constexpr int kRowsPerPass = Tile::kThreads / Tile::kChunksInRow, kChunks = kRows / kRowsPerPass;

  CK_DEVICE uint32_t target(uint32_t stage, int i) const { return stage + target_ + i * kRowsPerPass * Tile::kKBytes; }

  const Patches& patches_;
  uint32_t chunk_, target_, corners_[kChunks];
  uint4 staged_[kChunks];
};

Tensor read_input(Call& call) {
  const Tensor x = read_video(call, "x").dtype_is(DType::kFloat16);
  x.require(x.numel() > 0 && x.columns() % kChunkChannels == 0 && x.rows_aligned(kChunkChannels),
            "pixels must be made of whole, aligned vectors of 8 channels, not empty");
  int64_t span = x.columns();
  for (int back = 1; back < x.rank; ++back) span += (x.extent(back) - 1) * x.stride(back);
  return x.require(span / kChunkChannels <= UINT32_MAX && x.rows() <= gemm::kMaxExtent,
                   "must span less than 64 GiB, with fewer than 2^31 - 4096 pixels");
}

void fp16_conv3d(Call& call) {
  const Tensor x = read_input(call);
  const Tensor weight = read_video(call, "weight").dtype_is(DType::kFloat16).columns_are(x.columns()).contiguous();
  const int64_t steps[] = {call.integer("stride_t", 1, INT64_MAX), call.integer("stride_h", 1, INT64_MAX),
                           call.integer("stride_w", 1, INT64_MAX)};
  Patches patches{x.as<const uint4>()};
  const auto chunk_stride = [&](int back) { return static_cast<uint32_t>(x.stride(back) / kChunkChannels); };
  int64_t rows = x.extent(4), k = x.columns();
  patches.within.extents[0] = FastDivmod(k / kChunkChannels), patches.within.strides[0] = 1;
  patches.corners.strides[3] = chunk_stride(4);
  for (int back = 3; back >= 1; --back) {
    const int64_t step = steps[3 - back], taps = weight.extent(back);
    weight.require(taps >= 1 && taps <= x.extent(back), "must fit into x, and not be empty");
    const int64_t extent = (x.extent(back) - taps) / step + 1;
    patches.corners.extents[back - 1] = FastDivmod(extent);
    patches.corners.strides[back - 1] = static_cast<uint32_t>(step) * chunk_stride(back);
    if (back < 3) patches.within.extents[back] = FastDivmod(taps);
    patches.within.strides[back] = chunk_stride(back);
    rows *= extent, k *= taps;
  }
  patches.rows = static_cast<int>(rows);
  const int64_t n = weight.extent(4);
  const Tensor matrix = gemm::as_operand({{weight.data, weight.dtype, 2, {n, k}, {k, 1}}, weight.name, weight.device});
  gemm::run_fp16(call, "fp16_conv3d_mma", patches, matrix);
}

const Binding kBinding("fp16_conv3d_mma", fp16_conv3d);

}  // namespace
}  // namespace ck::vae
