// Where a point lies against a tetrahedron, exactly: in float64, and again in integers where that leaves doubt.
#pragma once

#include "geometry/wide_int.cuh"

namespace ck::geometry {

// From the point to a vertex.
template <class T>
struct Spoke {
  T x, y, z;
};

// Coordinates are below 2^61 in magnitude, so that a determinant of degree five fits ten words.
class Predicates {
 public:
  CK_DEVICE Predicates(const int64_t* vertices, int point)
      : vertices_(vertices), point_(point), origin_(load(vertices, point)) {}

  CK_DEVICE double squared_distance(int vertex) const { return square(rounded(vertex)); }

  // Six times the volume with the point in the place of that corner: negative if it is beyond the opposite face.
  // Only the sign is exact.
  CK_DEVICE double side(int4 tet, int corner) const {
    if (corner & 1) tet = rotated(tet);
    if (corner & 2) tet = rotated(rotated(tet));
    const Spoke<double> b = rounded(tet.y), c = rounded(tet.z), d = rounded(tet.w);
    double volume = determinant(b, c, d);
    // 6 terms of 8 roundings each.
    if (fabs(volume) <= 0x1p-46 * extent(b) * extent(c) * extent(d)) volume = exact_determinant(tet).sign();
    return corner & 1 ? -volume : volume;
  }

  // Whether the sphere through the corners of a tetrahedron of positive volume holds the point.
  CK_DEVICE bool is_in_sphere(int4 tet) const {
    const Spoke<double> a = rounded(tet.x), b = rounded(tet.y), c = rounded(tet.z), d = rounded(tet.w);
    const double power = square(a) * determinant(b, c, d) - square(b) * determinant(c, d, a) +
                         square(c) * determinant(d, a, b) - square(d) * determinant(a, b, c);
    // 18 terms for each corner, of 17 roundings each.
    const double doubt =
        0x1p-44 * extent(a) * extent(b) * extent(c) * extent(d) * (extent(a) + extent(b) + extent(c) + extent(d));
    return fabs(power) > doubt ? power > 0 : is_exactly_in_sphere(tet);
  }

 private:
  static CK_DEVICE Spoke<int64_t> load(const int64_t* vertices, int64_t vertex) {
    return {vertices[3 * vertex], vertices[3 * vertex + 1], vertices[3 * vertex + 2]};
  }
  CK_DEVICE Spoke<int64_t> exact(int vertex) const {
    const Spoke<int64_t> end = load(vertices_, vertex);
    return {end.x - origin_.x, end.y - origin_.y, end.z - origin_.z};
  }
  CK_DEVICE Spoke<double> rounded(int vertex) const {
    const Spoke<int64_t> spoke = exact(vertex);
    return {static_cast<double>(spoke.x), static_cast<double>(spoke.y), static_cast<double>(spoke.z)};
  }
  template <int kWords>
  CK_DEVICE Spoke<WideInt<kWords>> wide(int vertex) const {
    const Spoke<int64_t> spoke = exact(vertex);
    return {widen<kWords>(spoke.x), widen<kWords>(spoke.y), widen<kWords>(spoke.z)};
  }

  // An odd permutation.
  static CK_DEVICE int4 rotated(int4 tet) { return make_int4(tet.y, tet.z, tet.w, tet.x); }
  static CK_DEVICE double extent(Spoke<double> a) { return fmax(fmax(fabs(a.x), fabs(a.y)), fabs(a.z)); }
  template <class T>
  static CK_DEVICE T square(const Spoke<T>& a) {
    return a.x * a.x + a.y * a.y + a.z * a.z;
  }
  template <class T>
  static CK_DEVICE T determinant(const Spoke<T>& a, const Spoke<T>& b, const Spoke<T>& c) {
    return a.z * (b.x * c.y - c.x * b.y) + b.z * (c.x * a.y - a.x * c.y) + c.z * (a.x * b.y - b.x * a.y);
  }

  // Of the last three corners.
  CK_DEVICE WideInt<6> exact_determinant(int4 tet) const {
    return determinant(wide<6>(tet.y), wide<6>(tet.z), wide<6>(tet.w));
  }

  // A tie is broken as if each vertex were lifted off the paraboloid, infinitely more than the one before it
  // (simulation of simplicity). The tetrahedra are then unique, in whatever order the points go in.
  CK_DEVICE bool is_exactly_in_sphere(int4 tet) const {
    WideInt<10> power = {};
    int highest = point_;
    bool holds_a_tie = false;
#pragma unroll 1
    for (int corner = 0; corner < 4; ++corner, tet = rotated(tet)) {
      WideInt<6> volume = exact_determinant(tet);
      if (corner & 1) volume = WideInt<6>{} - volume;
      power = power + volume.widened<10>() * square(wide<4>(tet.x)).widened<10>();
      if (volume.sign() && tet.x > highest) highest = tet.x, holds_a_tie = !volume.is_negative();
    }
    return power.sign() ? !power.is_negative() : holds_a_tie;
  }

  const int64_t* vertices_;
  int point_;
  Spoke<int64_t> origin_;
};

}  // namespace ck::geometry
