// The number types of int8 layers, and the conversions between floats and bytes.
#pragma once
#include "structs.cuh"

struct Byte {
  unsigned char level;
};

// Two adjacent channels of an int8 layer's input, which is unsigned, or of its signed weights. The
// tensor cores take these in the layout of 16-bit floats, so one kernel can convolve both types.
struct BytePair {
  unsigned short bits;
  template <class... Operands> __device__ static void mma(Operands&&... all) { mma_int8(all...); }
};

template <>
struct Packed8<Byte> {
  Vec<unsigned, 2> words;
  __device__ int operator[](int i) const { return words[i / 4] >> i % 4 * 8 & 255; }
};

template <class T> constexpr bool IS_INT8 = false;
template <> constexpr bool IS_INT8<Byte> = true;
template <> constexpr bool IS_INT8<BytePair> = true;

// How bytes stand for floats. For a float type, both functions only convert, and do not scale.
struct Quantization {
  float scale = 1, inverse_scale = 1, zero_point = 0;

  // Adding 1.5 * 2^23 rounds a float to an integer, and leaves that in the mantissa's lowest bits.
  // Writing a byte into those bits converts it to a float without the slow I2F instruction.
  static constexpr float ROUNDER = 0x1.8p23f;

  template <class T>
  __device__ float dequantize(const Packed8<T>& x, int i) const {
    if constexpr (IS_INT8<T>) {
      const unsigned bits = __byte_perm(x.words[i / 4], __float_as_uint(ROUNDER), 0x7650 + i % 4);
      return (__uint_as_float(bits) - (ROUNDER + zero_point)) * scale;
    } else {
      return x[i];
    }
  }

  template <class T>
  __device__ Packed8<T> quantize(Vec<float, 8> z) const {
    if constexpr (IS_INT8<T>) {
#pragma unroll
      for (int i = 0; i < 8; i++) z[i] = fmaf(z[i], inverse_scale, ROUNDER) + (zero_point - ROUNDER);
      return {{pack_bytes(z.values), pack_bytes(z.values + 4)}};
    } else {
      return Packed8<T>::pack(z);
    }
  }
};
