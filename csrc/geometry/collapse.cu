// What collapsing each edge of a mesh would do to the faces around it.
#include "geometry/stars.cuh"
#include "geometry/vector.cuh"

namespace ck::geometry {
namespace {

constexpr float kLeastArea = 1e-6f, kEquilateral = 3.46410162f;

struct Params {
  Stars stars;
  const float* vertices;
  Indices edges;
  const float* positions;
  float cos_threshold;
  int32_t* flips;
  float* skinny;
  uint8_t* link_ok;
  int64_t count;
};

struct Shape {
  Vector normal;
  float area, sides;

  CK_DEVICE Shape(Vector a, Vector b, Vector c)
      : normal((b - a).cross(c - a)),
        area(sqrtf(normal.squared())),
        sides((b - a).squared() + (c - b).squared() + (a - c).squared()) {}

  CK_DEVICE bool has_normal() const { return area > kLeastArea * sides; }
};

struct Tally {
  int moved = 0, shared_twice = 0, flips = 0;
  float skinny = 0;

  CK_DEVICE void add_star(const Params& params, uint32_t vertex, uint32_t other_end, Vector position) {
    for (Span star = params.stars.of(vertex); star.first < star.end; ++star.first) {
      const uint2 rim = params.stars.rims[star.first];
      const uint32_t next = rim.x, last = rim.y;
      if (next == other_end || last == other_end || vertex == other_end) {
        ++shared_twice;
      } else if (max(next, last) < params.stars.vertex_count) {
        const Vector b = Vector::load(params.vertices, next), c = Vector::load(params.vertices, last);
        add_face(Shape(b, c, Vector::load(params.vertices, vertex)), Shape(b, c, position), params.cos_threshold);
      }
    }
  }

  CK_DEVICE void add_face(const Shape& before, const Shape& after, float cos_threshold) {
    const float quality = kEquilateral * after.area / fmaxf(after.sides, 1e-20f);
    ++moved;
    skinny += quality > 1 ? 0 : 1 - quality;
    flips += before.has_normal() && after.has_normal() &&
             before.normal.dot(after.normal) < cos_threshold * before.area * after.area;
  }
};

// Both lists are sorted, and may repeat a neighbour.
CK_DEVICE int count_common_neighbors(const Stars& stars, uint32_t a, uint32_t b) {
  const Span of_a = stars.of(a), of_b = stars.of(b);
  int common = 0;
  uint32_t counted = ~0u;
  for (uint32_t i = 2 * of_a.first, j = 2 * of_b.first; i < 2 * of_a.end && j < 2 * of_b.end;) {
    const uint32_t from_a = stars.link(i), from_b = stars.link(j);
    if (from_a == from_b && from_a != counted && from_a != a && from_a != b) ++common, counted = from_a;
    i += from_a <= from_b, j += from_b <= from_a;
  }
  return common;
}

__global__ void __launch_bounds__(kThreads) collapse_kernel(const Params params) {
  const int64_t edge = own_item();
  if (edge >= params.count) return;
  const uint32_t a = params.stars.vertex(params.edges[2 * edge]), b = params.stars.vertex(params.edges[2 * edge + 1]);
  const Vector position = Vector::load(params.positions, edge);
  Tally tally;
  tally.add_star(params, a, b, position), tally.add_star(params, b, a, position);
  params.flips[edge] = tally.flips;
  params.skinny[edge] = tally.skinny / max(tally.moved, 1);
  params.link_ok[edge] = count_common_neighbors(params.stars, a, b) <= tally.shared_twice / 2;
}

void edge_collapse_checks(Call& call) {
  const Stars stars = Stars::read(call);
  const Tensor vertices = read_packed(call, "vertices", DType::kFloat32, {stars.vertex_count, 3});
  const Tensor edges = read_rows(call, "edges", 2);
  const int64_t count = edges.rows();
  const Params params = {stars,
                         vertices.as<float>(),
                         Indices::of(edges),
                         read_packed(call, "positions", DType::kFloat32, {count, 3}).as<float>(),
                         call.finite("cos_threshold"),
                         read_packed(call, "flips", DType::kInt32, {count}).as<int32_t>(),
                         read_packed(call, "skinny", DType::kFloat32, {count}).as<float>(),
                         read_packed(call, "link_ok", DType::kUInt8, {count}).as<uint8_t>(),
                         count};
  call.run(ForEachItem<Params>{"collapse", collapse_kernel, params});
}

const Binding kBinding("edge_collapse_checks", edge_collapse_checks);

}  // namespace
}  // namespace ck::geometry
