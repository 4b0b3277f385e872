// What PyTorch needs of a device besides kernels: streams, events, allocators and hooks.
#pragma once

#include <c10/core/Storage.h>

namespace simulator {

// Every index below `device_count` names the same machine, so that rank 1 can ask for cuda:1.
void register_backend(int device_count);

// Of the calling thread's current device.
int current_stream();

c10::Allocator* device_allocator();

// Turns a CPU kernel's result into device memory without copying it.
c10::Storage adopt_as_device_storage(const c10::Storage& host);

}  // namespace simulator
