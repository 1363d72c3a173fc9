// Signed integers of several words, in two's complement. Every loop unrolls, so they stay in registers.
#pragma once

#include "platform/device.cuh"

namespace ck::geometry {

// Arithmetic wraps around, so it is exact whenever the result fits.
template <int kWords>
struct WideInt {
  uint32_t words[kWords];  // the least first

  template <int kMore>
  CK_DEVICE WideInt<kMore> widened() const {
    WideInt<kMore> wide;
#pragma unroll
    for (int i = 0; i < kMore; ++i) wide.words[i] = i < kWords ? words[i % kWords] : is_negative() ? ~0u : 0u;
    return wide;
  }

  CK_DEVICE bool is_negative() const { return words[kWords - 1] >> 31; }
  CK_DEVICE int sign() const {
    uint32_t any = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) any |= words[i];
    return is_negative() ? -1 : any != 0;
  }

  CK_DEVICE WideInt operator+(const WideInt& other) const { return add(other, false); }
  CK_DEVICE WideInt operator-(const WideInt& other) const { return add(other, true); }
  CK_DEVICE WideInt operator*(const WideInt& other) const {
    WideInt product = {};
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      uint64_t carry = 0;
#pragma unroll
      for (int j = 0; j < kWords - i; ++j) {
        carry += uint64_t{words[i]} * other.words[j] + product.words[i + j];
        product.words[i + j] = static_cast<uint32_t>(carry), carry >>= 32;
      }
    }
    return product;
  }

 private:
  CK_DEVICE WideInt add(const WideInt& other, bool negates) const {
    WideInt sum;
    uint64_t carry = negates;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      carry += uint64_t{words[i]} + (negates ? ~other.words[i] : other.words[i]);
      sum.words[i] = static_cast<uint32_t>(carry), carry >>= 32;
    }
    return sum;
  }
};

template <int kWords>
CK_DEVICE WideInt<kWords> widen(int64_t value) {
  return WideInt<2>{{static_cast<uint32_t>(value), static_cast<uint32_t>(value >> 32)}}.widened<kWords>();
}

}  // namespace ck::geometry
