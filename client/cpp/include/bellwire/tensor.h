// Arrays of numbers to and from the contract's Tensor.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "bellwire/v1/tensor.pb.h"

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Tensors are copied as they lie in memory, so Bellwire needs a little-endian machine"
#endif

namespace bellwire {

// Numbers in row-major order, which the server cuts into rows of the shape that it expects. For a Dict
// or a Tuple space it holds a tensor for each member. An empty one leaves its field out of a message.
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(v1::Tensor message) : message_(std::move(message)) {}

  template <typename T>
  Tensor(const T* elements, std::size_t count) {
    message_.set_dtype(DtypeOf<T>());
    if (count) message_.set_data(elements, count * sizeof(T));
  }
  template <typename T, typename = std::enable_if_t<std::is_arithmetic_v<T>>>
  Tensor(T number) : Tensor(&number, 1) {}
  template <typename T>
  Tensor(const std::vector<T>& elements) : Tensor(elements.data(), elements.size()) {}
  template <typename T, std::size_t N>
  Tensor(const std::array<T, N>& elements) : Tensor(elements.data(), N) {}
  Tensor(std::initializer_list<double> elements) : Tensor(elements.begin(), elements.size()) {}
  Tensor(const std::vector<bool>& flags) : Tensor(std::vector<uint8_t>(flags.begin(), flags.end())) {}

  static Tensor Dict(std::map<std::string, Tensor> members);
  static Tensor Tuple(std::vector<Tensor> members);

  // A member of a Dict, or of a Tuple.
  Tensor operator[](const std::string& name) const;
  Tensor operator[](std::size_t index) const { return (*this)[std::to_string(index)]; }

  // The elements, whatever their dtype, converted to T.
  template <typename T = double>
  std::vector<T> Vector() const {
    const std::vector<double> numbers = Numbers();
    return std::vector<T>(numbers.begin(), numbers.end());
  }
  // The only element.
  template <typename T = double>
  T Scalar() const {
    return static_cast<T>(Only());
  }

  bool empty() const {
    return message_.data().empty() && message_.values().empty() && message_.members().empty();
  }
  // The dimensions of a tensor from the server, rows first.
  std::vector<int64_t> shape() const { return {message_.shape().begin(), message_.shape().end()}; }
  const v1::Tensor& message() const& { return message_; }
  v1::Tensor message() && { return std::move(message_); }

 private:
  template <typename T>
  static constexpr v1::Dtype DtypeOf() {
    if constexpr (std::is_enum_v<T>) {
      return DtypeOf<std::underlying_type_t<T>>();
    } else {
      static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8, "A tensor holds numbers, in one flat array");
      constexpr int width = sizeof(T) == 1 ? 0 : sizeof(T) == 2 ? 1 : sizeof(T) == 4 ? 2 : 3;
      if (std::is_same_v<T, bool>) return v1::DTYPE_BOOL;
      if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? v1::DTYPE_FLOAT32 : v1::DTYPE_FLOAT64;
      return static_cast<v1::Dtype>((std::is_signed_v<T> ? v1::DTYPE_INT8 : v1::DTYPE_UINT8) + width);
    }
  }

  // A double holds any element exactly, as the server's integers lie within ±2^53.
  std::vector<double> Numbers() const;
  double Only() const;

  v1::Tensor message_;
};

}  // namespace bellwire
