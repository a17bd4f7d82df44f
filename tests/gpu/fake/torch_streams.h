#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Device.h>
#include <c10/core/Storage.h>

#include "tests/gpu/late_stream.h"

namespace optireduce::fake {

inline constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

LateStream& current_stream(c10::Device device);
c10::Allocator* device_allocator();

/// Loses the values.
void reallocate(const c10::Storage& storage, std::size_t bytes);

}  // namespace optireduce::fake
