// Points and directions in space.
#pragma once

#include "platform/device.cuh"

namespace ck::geometry {

struct Vector {
  float x, y, z;

  static CK_DEVICE Vector load(const float* rows, int64_t row) {
    return {rows[3 * row], rows[3 * row + 1], rows[3 * row + 2]};
  }
  CK_DEVICE void store(float* rows, int64_t row) const {
    rows[3 * row] = x, rows[3 * row + 1] = y, rows[3 * row + 2] = z;
  }

  CK_DEVICE Vector operator+(Vector other) const { return {x + other.x, y + other.y, z + other.z}; }
  CK_DEVICE Vector operator-(Vector other) const { return {x - other.x, y - other.y, z - other.z}; }
  CK_DEVICE Vector operator*(float factor) const { return {x * factor, y * factor, z * factor}; }

  CK_DEVICE float dot(Vector other) const { return x * other.x + y * other.y + z * other.z; }
  CK_DEVICE float squared() const { return dot(*this); }
  CK_DEVICE Vector cross(Vector other) const {
    return {y * other.z - z * other.y, z * other.x - x * other.z, x * other.y - y * other.x};
  }
  CK_DEVICE bool is_finite() const { return fabsf(x) < INFINITY && fabsf(y) < INFINITY && fabsf(z) < INFINITY; }
};

// By value, where `?:` on whole vectors could choose between addresses and so keep both in memory.
CK_DEVICE Vector choose(bool condition, Vector a, Vector b) {
  return {condition ? a.x : b.x, condition ? a.y : b.y, condition ? a.z : b.z};
}

struct Triangle {
  Vector a, b, c;
};

struct Box {
  Vector least, largest;
};

}  // namespace ck::geometry
