// Reads and writes the bytes that an update does, with next to no arithmetic: the speed of memory.
#include <cstdint>

extern "C" void touch_fp32(uint32_t* __restrict master, uint32_t* __restrict exp_avg,
                           uint32_t* __restrict exp_avg_sq, const uint32_t* __restrict grad, int64_t size) {
  for (int64_t i = 0; i < size; ++i) {
    master[i] += grad[i];
    exp_avg[i] += grad[i];
    exp_avg_sq[i] += grad[i];
  }
}

extern "C" void touch_16bit(uint32_t* __restrict master, uint32_t* __restrict exp_avg,
                            uint32_t* __restrict exp_avg_sq, const uint16_t* __restrict grad,
                            uint16_t* __restrict weight, int64_t size) {
  for (int64_t i = 0; i < size; ++i) {
    master[i] += grad[i];
    exp_avg[i] += grad[i];
    exp_avg_sq[i] += grad[i];
    weight[i] += grad[i];
  }
}
