// The point of a mesh that is nearest to each of many points.
#include "geometry/tree.cuh"

namespace ck::geometry {
namespace {

// Costs are squared distances.
struct Nearest {
  Vector point;
  float best;
  Vector offset = {0, 0, 0};

  CK_DEVICE float reach(const Box& box) const {
    const Vector below = box.least - point, above = point - box.largest;
    const auto gap = [](float a, float b) { return fmaxf(fmaxf(a, b), 0.0f); };
    return Vector{gap(below.x, above.x), gap(below.y, above.y), gap(below.z, above.z)}.squared();
  }

  CK_DEVICE void offer(Vector candidate) {
    if (candidate.squared() < best) best = candidate.squared(), offset = candidate;
  }

  CK_DEVICE void offer_side(Vector start, Vector end) {
    const Vector side = end - start, from = start - point;
    // fmaxf turns the NaN of a side without length into 0.
    offer(from + side * fminf(fmaxf(-from.dot(side) / side.squared(), 0.0f), 1.0f));
  }

  // Measured along the longest side and across it. A normal would lose all its digits in a sliver.
  CK_DEVICE void offer_inside(Vector start, Vector end, Vector apex) {
    const Vector base = end - start, to_point = point - start, to_apex = apex - start;
    const float along = to_point.dot(base) / base.squared(), foot = to_apex.dot(base) / base.squared();
    const Vector height = to_apex - base * foot, rest = to_point - base * along;
    const float up = rest.dot(height) / height.squared();
    if (up >= 0 && up * foot <= along && up * (1 - foot) <= 1 - along) offer(height * up - rest);
  }

  CK_DEVICE bool improve(const Triangle& triangle) {
    const auto [a, b, c] = triangle;
    const float before = best, ab = (b - a).squared(), bc = (c - b).squared(), ca = (a - c).squared();
    const bool from_a = ab >= bc && ab >= ca, from_b = bc >= ca;
    offer_inside(choose(from_a, a, choose(from_b, b, c)), choose(from_a, b, choose(from_b, c, a)),
                 choose(from_a, c, choose(from_b, a, b)));
    offer_side(a, b), offer_side(b, c), offer_side(c, a);
    return best < before;
  }
};

struct Params {
  Tree tree;
  const float* points;
  int64_t count;
  const int64_t* order;  // if given, it hands neighbouring threads points whose searches read the same nodes
  float max_dist;
  float *distance, *nearest;
  int64_t* found;
};

__global__ void __launch_bounds__(kThreads, kLeastBlocks) nearest_kernel(const Params params) {
  const int64_t item = params.order && own_item() < params.count ? params.order[own_item()] : own_item();
  if (!is_below(item, params.count)) return;
  Nearest query = {Vector::load(params.points, item), params.max_dist * params.max_dist};
  const int64_t found = params.max_dist > 0 && query.point.is_finite() ? Search(params.tree).find_best(query) : -1;
  params.found[item] = found;
  params.distance[item] = found < 0 ? params.max_dist : sqrtf(query.best);
  (query.point + query.offset).store(params.nearest, item);
}

void closest_point(Call& call) {
  const Tree tree = Tree::read(call);
  const Tensor points = read_rows(call, "points", 3).dtype_is(DType::kFloat32);
  const int64_t count = points.rows();
  const Params params = {tree,
                         points.as<float>(),
                         count,
                         call.skip_none() ? nullptr : read_packed(call, "order", DType::kInt64, {count}).as<int64_t>(),
                         call.not_nan("max_dist"),
                         read_packed(call, "distance", DType::kFloat32, {count}).as<float>(),
                         read_packed(call, "nearest", DType::kFloat32, {count, 3}).as<float>(),
                         read_packed(call, "found", DType::kInt64, {count}).as<int64_t>()};
  call.run(ForEachItem<Params>{"nearest", nearest_kernel, params});
}

const Binding kBinding("closest_point", closest_point);

}  // namespace
}  // namespace ck::geometry
