// Morton codes within the cube around the finite points, as in ops/geometry/bvh.py.
#include "core/ordered.cuh"
#include "core/reduce.cuh"
#include "geometry/items.cuh"

namespace ck::geometry {
namespace {

// Keeps the atomic operations few.
constexpr int kPointsPerThread = 16;

struct Params {
  const float* points;
  uint32_t* bounds;  // zeros at first; then each axis's max half coordinate, and its negated min, as `ordered`
  void* codes;
  bool is_int64;
  int bits;
  int64_t point_count, count;
};

// Halved so that no difference overflows. NaN unless finite.
CK_DEVICE float half_coordinate(const Params& params, int64_t point, int axis) {
  const float value = params.points[3 * point + axis];
  return fabsf(value) < INFINITY ? value / 2 : NAN;
}

__global__ void __launch_bounds__(kThreads) bounds_kernel(const Params params) {
  auto own = make_floats<6>([](int) { return -INFINITY; });
#pragma unroll 4
  for (int i = 0; i < kPointsPerThread; ++i) {
    const int64_t point = min(global_thread() + i * params.count, params.point_count - 1);
    own =
        make_floats<6>([&](int j) { return fmaxf(own[j], half_coordinate(params, point, j % 3) * (j < 3 ? 1 : -1)); });
  }
#pragma unroll
  for (int j = 0; j < 6; ++j) {
    const float bound = warp_reduce(own[j], kWarpSize, [](float a, float b) { return fmaxf(a, b); });
    if (threadIdx.x % kWarpSize == 0) atomicMax(params.bounds + j, ordered(bound));
  }
}

// Puts two zeros between any two of 21 bits.
CK_DEVICE uint64_t expand_bits(uint64_t bits) {
  bits = (bits | bits << 32) & 0x1f00000000ffff, bits = (bits | bits << 16) & 0x1f0000ff0000ff;
  bits = (bits | bits << 8) & 0x100f00f00f00f00f, bits = (bits | bits << 4) & 0x10c30c30c30c30c3;
  return (bits | bits << 2) & 0x1249249249249249;
}

__global__ void __launch_bounds__(kThreads) codes_kernel(const Params params) {
  const int64_t point = global_thread();
  if (point >= params.count) return;
  const auto bounds = make_floats<6>([&](int j) { return unordered(params.bounds[j]); });
  const float side = fmaxf(fmaxf(bounds[0] + bounds[3], bounds[1] + bounds[4]), bounds[2] + bounds[5]);
  uint64_t code = 0;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    const float share = __saturatef(__fdividef(half_coordinate(params, point, axis) + bounds[3 + axis], side));
    code = code << 1 | expand_bits(static_cast<uint32_t>(share * ((1 << params.bits) - 1)));
  }
  if (params.is_int64) {
    static_cast<uint64_t*>(params.codes)[point] = code;
  } else {
    static_cast<uint32_t*>(params.codes)[point] = static_cast<uint32_t>(code);
  }
}

struct Launch {
  Params for_points;

  Plan plan() const { return kAuxiliary; }
  void operator()(Stream stream) const {
    Params for_bounds = for_points;
    for_bounds.count = ceil_div(for_points.count, kPointsPerThread);
    ForEachItem<Params>{nullptr, bounds_kernel, for_bounds}(stream);
    ForEachItem<Params>{nullptr, codes_kernel, for_points}(stream);
  }
};

void morton_codes(Call& call) {
  const Tensor points = read_rows(call, "points", 3).dtype_is(DType::kFloat32);
  const int64_t count = points.rows();
  uint32_t* const bounds = read_contiguous(call, "bounds", DType::kInt32, {6}).as<uint32_t>();
  const Tensor codes = call.tensor("codes").shape_is({count});
  const bool is_int64 = Indices::of(codes).is_int64;
  const int bits = static_cast<int>(call.integer("bits", 1, is_int64 ? 21 : 10));
  call.run(Launch{{points.as<float>(), bounds, codes.data, is_int64, bits, count, count}});
}

const Binding kBinding("morton_codes", morton_codes);

}  // namespace
}  // namespace ck::geometry
