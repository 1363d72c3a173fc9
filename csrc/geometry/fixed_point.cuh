// Fixed-point numbers of several words, in which sums of floats are exact and do not depend on their order.
#pragma once

#include "platform/device.cuh"

namespace ck::geometry {

using Word = unsigned long long;  // what atomicAdd takes

// Two's complement, with the lowest word first.
template <int kWords>
struct FixedPoint {
  Word words[kWords];

  // value * 2^shift, rounded down
  CK_DEVICE static FixedPoint shifted(Word value, int shift) {
    FixedPoint result;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int left = shift - 64 * i;
      result.words[i] = left <= -64 || left >= 64 ? 0 : left >= 0 ? value << left : value >> -left;
    }
    return result;
  }

  CK_DEVICE FixedPoint operator+(const FixedPoint& other) const { return add(other, 0); }
  CK_DEVICE FixedPoint operator-(const FixedPoint& other) const { return add(other, ~Word{0}); }
  CK_DEVICE FixedPoint operator-() const { return FixedPoint{} - *this; }

  CK_DEVICE bool is_negative() const { return words[kWords - 1] >> 63; }
  CK_DEVICE bool is_positive() const { return (-*this).is_negative(); }
  CK_DEVICE bool operator>(const FixedPoint& other) const { return (other - *this).is_negative(); }

  // Each word wraps around for exactly one thread, so the sum is right once all of them are done.
  CK_DEVICE void atomic_add(const FixedPoint& other) {
    Word carry = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const Word term = other.words[i] + carry;
      carry = term ? atomicAdd(words + i, term) + term < term : carry;
    }
  }

 private:
  CK_DEVICE FixedPoint add(const FixedPoint& other, Word flip) const {
    FixedPoint sum;
    Word carry = flip & 1;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const Word term = (other.words[i] ^ flip) + carry;
      sum.words[i] = words[i] + term;
      carry = term ? sum.words[i] < term : carry;
    }
    return sum;
  }
};

// Calls `body` with a FixedPoint. Six words hold any sum of 2^31 floats, and 2^31 times that.
template <class Body>
void dispatch_words(int64_t words, Body body) {
  if (words == 1) return body(FixedPoint<1>{});
  if (words == 2) return body(FixedPoint<2>{});
  body(FixedPoint<6>{});
}

}  // namespace ck::geometry
