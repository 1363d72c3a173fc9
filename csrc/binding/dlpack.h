// The part of the DLPack 1.x binary interface through which torch describes a tensor.
#pragma once

#include <cstdint>

namespace ck::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr char kTypeAttribute[] = "__dlpack_c_exchange_api__";
constexpr char kCapsuleName[] = "dlpack_exchange_api";

enum DeviceType : int32_t { kCuda = 2, kRocm = 10 };
enum TypeCode : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kFloat8E4M3Fn = 10, kFloat8E5M2 = 12 };

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_index;
  int32_t rank;
  uint8_t type_code;
  uint8_t type_bits;
  uint16_t type_lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
};

struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const void* older_api;
  const void* managed_tensor_functions[3];
  int (*describe)(void* python_object, Tensor* description);
};

}  // namespace ck::dlpack
