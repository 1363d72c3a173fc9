// Where each of many rays first meets a mesh. None slips between triangles that share a side.
#include "geometry/tree.cuh"

namespace ck::geometry {
namespace {

// A few roundings, so that a box never hides what its triangle would show.
constexpr float kSlack = 1e-6f;

// Twice the area between the ray and a side. The second term is what the first lost, so the sign is exact.
CK_DEVICE float side_area(Vector from, Vector to) {
  const float rounded = from.y * to.x;
  return fmaf(from.x, to.y, -rounded) + fmaf(-from.y, to.x, rounded);
}

struct Ray {
  Vector origin, inverse;
  float tmin, best;
  bool culls, along_x, along_y;
  Vector shear;

  CK_DEVICE Ray(Vector origin, Vector direction, float tmin, float tmax, bool culls)
      : origin(origin),
        inverse{1 / direction.x, 1 / direction.y, 1 / direction.z},
        tmin(tmin),
        best(tmax),
        culls(culls) {
    along_x = fabsf(direction.x) >= fmaxf(fabsf(direction.y), fabsf(direction.z));
    along_y = fabsf(direction.y) >= fabsf(direction.z);
    const Vector turned = turn(direction);
    shear = {-turned.x / turned.z, -turned.y / turned.z, 1 / turned.z};
  }

  CK_DEVICE Vector turn(Vector v) const {
    return choose(along_x, {v.y, v.z, v.x}, choose(along_y, {v.z, v.x, v.y}, v));
  }

  // To where the ray is the z axis, and z is t.
  CK_DEVICE Vector project(Vector corner) const {
    const Vector v = turn(corner - origin);
    return {fmaf(shear.x, v.z, v.x), fmaf(shear.y, v.z, v.y), shear.z * v.z};
  }

  CK_DEVICE float reach(const Box& box) const {
    const Vector low = box.least - origin, high = box.largest - origin;
    float entry = tmin, exit = INFINITY;
    // A ray within a face gives NaN, which fmaxf and fminf pass over.
    const auto narrow = [&](float from, float to, float rate) {
      entry = fmaxf(entry, (rate < 0 ? to : from) * rate), exit = fminf(exit, (rate < 0 ? from : to) * rate);
    };
    narrow(low.x, high.x, inverse.x), narrow(low.y, high.y, inverse.y), narrow(low.z, high.z, inverse.z);
    entry *= entry < 0 ? 1 + kSlack : 1 - kSlack;
    return entry <= exit ? entry : INFINITY;
  }

  CK_DEVICE bool improve(const Triangle& triangle) {
    const Vector a = project(triangle.a), b = project(triangle.b), c = project(triangle.c);
    const float u = side_area(b, c), v = side_area(c, a), w = side_area(a, b), area = u + v + w;
    const bool is_inside = fminf(fminf(u, v), w) >= 0 || fmaxf(fmaxf(u, v), w) <= 0;
    const float t = a.z + (v * (b.z - a.z) + w * (c.z - a.z)) / area;
    const bool is_front = (area < 0) != (shear.z < 0);
    if (!(is_inside && t > tmin && t < best && (is_front || !culls))) return false;
    best = t;
    return true;
  }
};

struct Params {
  Tree tree;
  const float *origins, *directions;
  int64_t count;
  float tmin, tmax;
  bool culls;
  float* t;
  int64_t* found;
};

__global__ void __launch_bounds__(kThreads, kLeastBlocks) rays_kernel(const Params params) {
  const int64_t item = own_item();
  if (item >= params.count) return;
  const Vector origin = Vector::load(params.origins, item), direction = Vector::load(params.directions, item);
  Ray ray(origin, direction, params.tmin, params.tmax, params.culls);
  const bool is_ray = origin.is_finite() && direction.is_finite() && ray.shear.is_finite();
  params.found[item] = is_ray ? Search(params.tree).find_best(ray) : -1;
  params.t[item] = ray.best;
}

void closest_hit(Call& call) {
  const Tree tree = Tree::read(call);
  const Tensor origins = read_rows(call, "origins", 3).dtype_is(DType::kFloat32);
  const int64_t count = origins.rows();
  const Params params = {tree,
                         origins.as<float>(),
                         read_packed(call, "directions", DType::kFloat32, {count, 3}).as<float>(),
                         count,
                         call.not_nan("tmin"),
                         call.not_nan("tmax"),
                         call.flag("cull_backface"),
                         read_packed(call, "t", DType::kFloat32, {count}).as<float>(),
                         read_packed(call, "found", DType::kInt64, {count}).as<int64_t>()};
  call.run(ForEachItem<Params>{"rays", rays_kernel, params});
}

const Binding kBinding("closest_hit", closest_hit);

}  // namespace
}  // namespace ck::geometry
