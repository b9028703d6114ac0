// Number types and tensor addressing for all kernels. structs.py repeats the structs in ctypes.
#pragma once
#include "ptx.cuh"

struct Half {
  unsigned short bits;
  __device__ operator float() const { return fp16_to_float(bits); }
  __device__ static unsigned pack(float low, float high) { return pack_fp16x2(low, high); }
  template <class... Operands> __device__ static void mma(Operands&&... all) { mma_fp16(all...); }
};

struct BFloat {
  unsigned short bits;
  __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
  __device__ static unsigned pack(float low, float high) { return round(low) | round(high) << 16; }
  __device__ static unsigned round(float value) {
    unsigned fp32 = __float_as_uint(value);
    return value != value ? 0x7fc0 : (fp32 + 0x7fff + (fp32 >> 16 & 1)) >> 16;  // Ties go to even.
  }
  template <class... Operands> __device__ static void mma(Operands&&... all) { mma_bf16(all...); }
};

template <bool, class IfTrue, class IfFalse> struct Conditional { using Type = IfTrue; };
template <class IfTrue, class IfFalse> struct Conditional<false, IfTrue, IfFalse> {
  using Type = IfFalse;
};

// N values, aligned so that the compiler moves them with vector loads and stores of up to 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vec {
  T values[N];
  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

// Loads eight read-only 32-bit values. __ldg lets the compiler move the load ahead of any store.
template <class T>
__device__ inline Vec<T, 8> load_const8(const T* first) {
  const uint4 chunks[] = {__ldg((const uint4*)first), __ldg((const uint4*)first + 1)};
  return *(const Vec<T, 8>*)chunks;
}

// Prefetches a layer's weights from DRAM into L2, which speeds up small batches. The first
// `threads` threads of each block must call it.
__device__ inline void prefetch_across_grid(const void* first, unsigned bytes, unsigned threads) {
  constexpr unsigned LINE = 128;
#pragma unroll 1
  for (unsigned i = blockIdx.x * threads + threadIdx.x; i < bytes / LINE; i += gridDim.x * threads)
    prefetch((const char*)first + i * LINE);
}

// Eight floats of type T, as they lie in memory. 16-bit values are packed in pairs, one per word.
template <class T>
struct Packed8 {
  Vec<unsigned, 4> pairs;
  __device__ float operator[](int i) const {
    return T{(unsigned short)(pairs[i / 2] >> i % 2 * 16)};
  }
  __device__ static Packed8 pack(const Vec<float, 8>& values) {
    Packed8 packed;
#pragma unroll
    for (int i = 0; i < 4; i++) packed.pairs[i] = T::pack(values[2 * i], values[2 * i + 1]);
    return packed;
  }
};

template <>
struct Packed8<float> : Vec<float, 8> {
  __device__ static Packed8 pack(const Vec<float, 8>& values) { return {values}; }
};

// Fast division by a run-time value: the host precomputes a multiplier and a shift.
struct Divisor {
  unsigned value, magic, shift;
  __device__ unsigned divide(unsigned n) const { return (unsigned long long)n * magic >> shift; }
};

struct Pixel {
  unsigned image, row, column;
  unsigned in_image;  // row * width + column
};

// Converts a flat index over all pixels of a batch to an image, a row and a column.
struct Pixels {
  unsigned count;
  Divisor per_image, per_row;
  __device__ Pixel operator[](unsigned index) const {
    unsigned image = per_image.divide(index), in_image = index - image * per_image.value;
    unsigned row = per_row.divide(in_image);
    return {image, row, in_image - row * per_row.value, in_image};
  }
};

// A strided view of an (N, C, H, W) tensor. `at` gives the address of a pixel's first channel.
template <class T>
struct Buffer {
  T* data;
  unsigned image, channel, row, column;  // The strides, in elements.
  __device__ T* at(Pixel p) const {
    return data + (unsigned long long)p.image * image + (p.row * row + p.column * column);
  }
};
