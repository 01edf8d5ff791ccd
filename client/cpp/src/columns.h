#pragma once

#include <utility>

#include "bellwire/tensor.h"

// Moves a tensor into a message's field. The server tells an absent field from an empty one, and merely
// reaching a field makes it present, so this must be a macro.
#define BELLWIRE_PUT(target, field, tensor)                                           \
  do {                                                                                \
    if (!(tensor).empty()) *(target).mutable_##field() = std::move(tensor).message(); \
  } while (false)

namespace bellwire {

inline Tensor Take(v1::Tensor* field) { return Tensor(std::move(*field)); }

}  // namespace bellwire
