// Addressing the tensors that maps.py describes. arguments.py has these structs' twins.
#pragma once
#include "ptx.cuh"

struct Half {
  unsigned short bits;
  __device__ operator float() const { return from_half(bits); }
  __device__ static unsigned pair(float low, float high) { return to_halves(low, high); }
};

struct BFloat {
  unsigned short bits;
  __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
  __device__ static unsigned pair(float low, float high) { return of(low) | of(high) << 16; }
  __device__ static unsigned of(float value) {
    unsigned whole = __float_as_uint(value);
    return value != value ? 0x7fc0 : (whole + 0x7fff + (whole >> 16 & 1)) >> 16;  // ties to even
  }
};

// So many values, moved by the widest loads and stores that fit them.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Run {
  T values[N];
  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

// Eight values that nothing writes, so that the load may move ahead of any store.
template <class T>
__device__ inline Run<T, 8> constants(const T* first) {
  const uint4 quads[] = {__ldg((const uint4*)first), __ldg((const uint4*)first + 1)};
  return *(const Run<T, 8>*)quads;
}

// Eight floats as they are stored. Short ones stay in pairs, which the hardware converts at once.
template <class Short>
struct Eight {
  Run<unsigned, 4> pairs;
  __device__ float operator[](int i) const {
    return Short{(unsigned short)(pairs[i / 2] >> i % 2 * 16)};
  }
  __device__ static Eight of(const Run<float, 8>& values) {
    Eight eight;
#pragma unroll
    for (int i = 0; i < 4; i++) eight.pairs[i] = Short::pair(values[2 * i], values[2 * i + 1]);
    return eight;
  }
};

template <>
struct Eight<float> : Run<float, 8> {
  __device__ static Eight of(const Run<float, 8>& values) { return {values}; }
};

// Division by a number that only the host knows, as one multiplication.
struct Divisor {
  unsigned value, magic, shift;
  __device__ unsigned into(unsigned n) const { return (unsigned long long)n * magic >> shift; }
};

struct Pixel {
  unsigned image, row, column;
  unsigned in_image;  // counted along the rows
};

// Numbers the pixels of a batch.
struct Pixels {
  unsigned count;
  Divisor per_image, per_row;
  __device__ Pixel operator[](unsigned number) const {
    unsigned image = per_image.into(number), in_image = number - image * per_image.value;
    unsigned row = per_row.into(in_image);
    return {image, row, in_image - row * per_row.value, in_image};
  }
};

template <class T>
struct Map {
  T* origin;
  unsigned image, channel, row, column;  // strides
  __device__ T* at(Pixel p) const {
    return origin + (unsigned long long)p.image * image + (p.row * row + p.column * column);
  }
};
