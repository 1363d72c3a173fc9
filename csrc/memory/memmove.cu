#include "binding/call.h"
#include "memory/memmove.cuh"

namespace ck::memory {
namespace {

void move_bytes(Call& call) {
  const Tensor target = call.tensor("dst").dtype_is(DType::kUInt8).packed();
  const Tensor source = call.tensor("src").dtype_is(DType::kUInt8).shaped_like(target).packed();
  const Tensor zeros =
      call.tensor("zeros").dtype_is(DType::kInt32).numel_is(Move::progress_words(target.numel())).packed();
  call.run(Move(target, source, zeros.as<uint32_t>()));
}

const Binding kBinding("memmove", move_bytes);

}  // namespace
}  // namespace ck::memory
