// fp16, bf16 and int8 convolution from Turing on, as a persistent implicit GEMM on mma.sync: M is
// the output pixels, N the filters, and K the kernel taps times the channels of a channels-last
// input. In int8, each 16-bit element holds two channels, so channel counts here are halved.
//
// All threads copy operands into a ring of STAGES shared-memory stages, and run ahead into the
// block's next tile. A stage holds TILE_K channels of TAPS adjacent taps. With a stride of 1,
// adjacent outputs read overlapping input pixels, so one strip of them serves all taps of a kernel
// row, which divides the input's traffic by TAPS. Otherwise TAPS is 1, as in im2col.
//
// A layer with few tiles splits K among WARPS_K warps, which add their sums in a fixed order.
//
// The weight layout is [filter tile][stage], each in the order of mma.sync's registers. N is
// permuted so that each lane accumulates eight adjacent filters. conv_mma.py defines the macros.
#include "copy_queue.cuh"
#include "epilogue.cuh"

constexpr int TILE_M = 16 * M_TILES * WARPS_M, TILE_N = 32 * N_GROUPS * WARPS_N;
constexpr int THREADS = 32 * WARPS_M * WARPS_N * WARPS_K;
constexpr int SLICES = TILE_K / 16;  // One mma.sync multiplies a slice of 16 channels.
constexpr int WARP_SLICES = SLICES / WARPS_K, MMA_STEPS = TAPS * WARP_SLICES;

// Shared memory is addressed in chunks of 16 bytes. The strip has one slot for each input pixel,
// and a slot is CHUNKS chunks long. Eight more slots hold the strip's halo, and then the zeros that
// pad the left and right edges.
constexpr int CHUNKS = TILE_K / 8, HALO = TAPS / 2, SLOTS = TILE_M + (HALO ? 8 : 0);
constexpr int INPUT_CHUNKS = SLOTS * CHUNKS, WEIGHT_CHUNKS = TAPS * CHUNKS * TILE_N;
constexpr int ZERO_CHUNKS = CHUNKS < 8 ? 8 : CHUNKS;
constexpr int INPUT_COPIES = (INPUT_CHUNKS + THREADS - 1) / THREADS;
constexpr int COPIES = INPUT_COPIES + (WEIGHT_CHUNKS + THREADS - 1) / THREADS;
static_assert(SLICES % WARPS_K == 0 && THREADS % (8 * CHUNKS) == 0 && HALO <= 2);

struct Stage {
  uint4 input[INPUT_CHUNKS], weights[WEIGHT_CHUNKS];
};

// Returns a chunk's place in the strip. Any eight consecutive slots have it in different banks.
__device__ inline unsigned swizzle(unsigned slot, unsigned chunk) {
  return slot * CHUNKS + (chunk ^ slot % 8 / (ZERO_CHUNKS / CHUNKS));
}

struct ConvArgs {
  Epilogue epilogue;
  Buffer<const uint4> input;  // The strides count chunks.
  const uint4* weights;
  Divisor tiles_n;
  unsigned tiles, k_steps;
  unsigned chunks, height, width;  // The input's size.
  int size, stride_y, stride_x, padding;

  __device__ unsigned tile_m(unsigned tile) const { return tiles_n.divide(tile); }
  __device__ unsigned tile_n(unsigned tile) const { return tile - tile_m(tile) * tiles_n.value; }
};

// One thread's share of the copies into shared memory. It walks through the stages of each of the
// block's tiles, and yields zeros after the last one, so that the main loop needs no branch.
struct Loader {
  const ConvArgs& args;
  CopyQueue<COPIES> queue;
  unsigned tile, ky, kx, chunk;
  const uint4* weights;
  struct {
    unsigned offset, row, column;  // The input pixel under the window's first tap.
  } windows[INPUT_COPIES];
  const unsigned first_chunk = keep_in_register(swizzle(slot(0), threadIdx.x % CHUNKS));

  __device__ static unsigned slot(int copy) { return (copy * THREADS + threadIdx.x) / CHUNKS; }

  __device__ void start(unsigned next_tile) {
    tile = next_tile, ky = kx = chunk = 0;
    weights = args.weights + args.tile_n(tile) * args.k_steps * WEIGHT_CHUNKS + threadIdx.x;
    const auto& pixels = args.epilogue.pixels;
#pragma unroll
    for (int copy = 0; copy < INPUT_COPIES; copy++) {
      // Slots before the first pixel or after the last feed no output, so any pixel will do.
      const unsigned index = args.tile_m(tile) * TILE_M + slot(copy) - HALO;
      const Pixel pixel = pixels[min(index, pixels.count - 1)];
      auto& [offset, row, column] = windows[copy];
      row = pixel.row * args.stride_y - args.padding;
      column = HALO ? pixel.column : pixel.column * args.stride_x - args.padding;
      offset = pixel.image * args.input.image + row * args.input.row + column * args.input.column;
      if (HALO && slot(copy) >= TILE_M + 2 * HALO) row = args.height;
      offset = keep_in_register(offset), row = keep_in_register(row);
    }
  }

  __device__ void advance() {
    weights += WEIGHT_CHUNKS;
    if ((chunk += CHUNKS) < args.chunks) return;
    chunk = 0;
    if (!HALO && ++kx < args.size) return;
    kx = 0;
    if (++ky == args.size) start(tile + gridDim.x);
  }

  __device__ void copy_input(int copy, Stage& stage) {
    const auto [offset, row, column] = windows[copy];
    const unsigned own = chunk + threadIdx.x % CHUNKS;
    const bool in_image = !PADS || (row + ky < args.height && (HALO || column + kx < args.width));
    const unsigned from = offset + (ky * args.input.row + kx * args.input.column + own);
    if ((copy + 1) * THREADS <= INPUT_CHUNKS || copy * THREADS + threadIdx.x < INPUT_CHUNKS)
      queue.copy(copy, stage.input + first_chunk + copy * THREADS, args.input.data + from,
                 tile < args.tiles && own < args.chunks && in_image);
  }

  __device__ void copy_weights(int copy, Stage& stage) {
    const int first = (copy - INPUT_COPIES) * THREADS;
    if (first + THREADS <= WEIGHT_CHUNKS || first + threadIdx.x < WEIGHT_CHUNKS)
      queue.copy(copy, stage.weights + first + threadIdx.x, weights + first, tile < args.tiles);
  }

  // Starts the copies numbered from `first` up to `end`. The input's come before the weights'.
  __device__ void copy(int first, int end, Stage& stage) {
#pragma unroll
    for (int i = 0; i < COPIES; i++)
      if (i >= first && i < end) i < INPUT_COPIES ? copy_input(i, stage) : copy_weights(i, stage);
  }

  // Starts filling all stages but the last. The weights do not depend on the previous kernel, so
  // where kernels overlap, their copies start before it ends.
  __device__ void fill(Stage* stages) {
    constexpr bool EARLY_WEIGHTS = CAPABILITY >= 90;
    start(blockIdx.x);
    if constexpr (EARLY_WEIGHTS) {
      Loader early = *this;
#pragma unroll 1
      for (int i = 0; i < STAGES - 1 && early.tile < args.tiles; i++, early.advance())
        early.copy(INPUT_COPIES, COPIES, stages[i]);
    }
    wait_for_previous_kernels();
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; i++, queue.commit())
      if (tile < args.tiles) copy(0, EARLY_WEIGHTS ? INPUT_COPIES : COPIES, stages[i]), advance();
  }
};

// One lane's registers for one slice of K: its rows of the input, and its columns of the weights.
struct Operands {
  unsigned rows[M_TILES][4], columns[2 * N_GROUPS][4];
};

// One lane's fragment of an output tile. Its results are VEC8S runs of eight filters of a pixel.
struct Fragment {
  static constexpr int VEC8S = 2 * M_TILES * N_GROUPS, OWN_VEC8S = VEC8S / WARPS_K;
  // The biases and residuals are loaded before the main loop, unless they need too many registers.
  static constexpr bool PRELOADS = OWN_VEC8S <= 4;
  static_assert(VEC8S % WARPS_K == 0);

  const Epilogue& epilogue;
  const unsigned tile_pixel, tile_filter;
  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const unsigned warp_pixel = warp % WARPS_M * 16 * M_TILES;
  const unsigned warp_filter = warp / WARPS_M % WARPS_N * 32 * N_GROUPS;
  const unsigned warp_k = warp / (WARPS_M * WARPS_N) % WARPS_K;
  unsigned row_bytes[TAPS][M_TILES];  // Where in the strip this lane points ldmatrix.
  Sum sums[M_TILES][4 * N_GROUPS][4] = {};
  Vec<Sum, 8> biases[N_GROUPS];  // Starting `sums` at these makes ptxas copy them in each step.
  Packed8<Residual> residuals[OWN_VEC8S];

  __device__ unsigned index(unsigned vec8) const {
    return tile_pixel + warp_pixel + vec8 / N_GROUPS * 8 + lane / 4;
  }
  __device__ unsigned filter(unsigned vec8) const {
    return tile_filter + warp_filter + vec8 % N_GROUPS * 32 + lane % 4 * 8;
  }
  __device__ Sum& sum(int vec8, int i) {
    const int row = vec8 / N_GROUPS;
    return sums[row / 2][vec8 % N_GROUPS * 4 + i / 2][row % 2 * 2 + i % 2];
  }
  // The warps that split K also share the epilogue. This is the i-th vec8 that this lane stores.
  __device__ unsigned own_vec8(int i) const { return warp_k * OWN_VEC8S + i; }

  __device__ void init() {
#pragma unroll
    for (int m = 0; m < M_TILES; m++) {
      const unsigned slot = warp_pixel + 16 * m + lane % 16;
      const unsigned column = epilogue.pixels[tile_pixel + slot].column;
#pragma unroll
      for (int tap = 0; tap < TAPS; tap++) {
        const unsigned chunk = swizzle(slot + tap, 2 * WARP_SLICES * warp_k + lane / 16);
        const bool inside = tap == HALO || column + tap - HALO < epilogue.pixels.per_row.value;
        // A tap beyond the image's edge reads zeros from the same bank, to avoid a conflict.
        const unsigned zeros = INPUT_CHUNKS - ZERO_CHUNKS + chunk % ZERO_CHUNKS;
        row_bytes[tap][m] = keep_in_register(sizeof(uint4) * (inside ? chunk : zeros));
      }
    }
    if (PRELOADS) load_biases_and_residuals();
  }

  __device__ void load_biases_and_residuals() {
#pragma unroll
    for (int i = 0; i < N_GROUPS; i++)
      biases[i] = load_const8(epilogue.initial_sums + filter(own_vec8(i)));
#pragma unroll
    for (int i = 0; i < OWN_VEC8S; i++)
      if (const unsigned vec8 = own_vec8(i); index(vec8) < epilogue.pixels.count)
        residuals[i] = epilogue.load_residual(epilogue.pixels[index(vec8)], filter(vec8));
  }

  __device__ Operands load(const Stage& stage, int step) const {
    const int tap = step / WARP_SLICES, slice = step % WARP_SLICES;
    const uint4* columns = stage.weights + (WARP_SLICES * warp_k * TILE_N + warp_filter) * 2 + lane;
    Operands operands;
#pragma unroll
    for (int m = 0; m < M_TILES; m++)
      load_matrices(operands.rows[m], (const char*)stage.input + (row_bytes[tap][m] ^ 32 * slice));
#pragma unroll
    for (int n = 0; n < 2 * N_GROUPS; n++)
      load_matrices(operands.columns[n], columns + (tap * SLICES + slice) * TILE_N * 2 + 32 * n);
    return operands;
  }

  __device__ void accumulate(const Operands& operands) {
#pragma unroll
    for (int m = 0; m < M_TILES; m++) {
      const auto& rows = operands.rows[m];
      const unsigned upper[] = {rows[0], rows[2]}, lower[] = {rows[1], rows[3]};
#pragma unroll
      for (int n = 0; n < 4 * N_GROUPS; n++)
        Input::mma(sums[m][n], upper, lower, &operands.columns[n / 2][n % 2 * 2]);
    }
  }

  // Adds up the warps' partial sums through `shared`, into each lane's first OWN_VEC8S.
  __device__ void reduce(uint4* shared) {
    constexpr int LANES = THREADS / WARPS_K;
    auto partials = (Vec<Sum, 4>(*)[VEC8S][2][LANES])shared;
    auto partial = [&](unsigned k, unsigned vec8, int i) -> Sum& {
      return partials[k][vec8][i / 4][threadIdx.x % LANES][i % 4];
    };
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8 * VEC8S; i++) partial(warp_k, i / 8, i % 8) = sum(i / 8, i % 8);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < WARPS_K; k++)
#pragma unroll
      for (int i = 0; i < 8 * OWN_VEC8S; i++)
        sum(i / 8, i % 8) = partial(k, own_vec8(i / 8), i % 8) + (k ? sum(i / 8, i % 8) : 0);
  }

  __device__ void run_epilogue() {
    if (!PRELOADS) load_biases_and_residuals();
    Vec<float, 8> z[OWN_VEC8S];
#pragma unroll
    for (int own = 0; own < OWN_VEC8S; own++) {
      Vec<Sum, 8> biased;
#pragma unroll
      for (int i = 0; i < 8; i++) biased[i] = sum(own, i) + biases[own % N_GROUPS][i];
      z[own] = epilogue.to_floats(filter(own_vec8(own % N_GROUPS)), biased);
    }
#pragma unroll
    for (int own = 0; own < OWN_VEC8S; own++) {
      const unsigned vec8 = own_vec8(own);
      if (index(vec8) >= epilogue.pixels.count) return;
      const Pixel pixel = epilogue.pixels[index(vec8)];
      epilogue.activate_and_store(pixel, filter(vec8), z[own], residuals[own]);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    convolve(const __grid_constant__ ConvArgs args) {
  Stage* stages = (Stage*)get_shared_memory();
  launch_dependents();
  const unsigned weight_bytes = args.tiles_n.value * args.k_steps * sizeof stages->weights;
  prefetch_across_grid(args.weights, weight_bytes, THREADS);
  Loader loader{args};
  loader.fill(stages);

  unsigned reading = 0, writing = STAGES - 1;
  for (unsigned tile = blockIdx.x; tile < args.tiles; tile += gridDim.x) {
    Fragment fragment{args.epilogue, args.tile_m(tile) * TILE_M, args.tile_n(tile) * TILE_N};
    fragment.init();
    // The products lag one step behind the loads, so the tensor cores have work after a barrier.
    // `loaded` must be initialised, or ptxas can give it the same registers as `next`.
    Operands loaded = {};
#pragma unroll 1
    for (unsigned k_step = 0; k_step < args.k_steps; k_step++) {
      loader.queue.wait<STAGES - 2>();
      __syncthreads();
#pragma unroll
      for (int step = 0; step < MMA_STEPS; step++) {
        const Operands next = fragment.load(stages[reading], step);
        if (k_step > 0 || step > 0) fragment.accumulate(loaded);
        loaded = next;
        constexpr int SPREAD = (MMA_STEPS + 1) / 2;  // The copies start in this many steps.
        loader.copy(COPIES * step / SPREAD, COPIES * (step + 1) / SPREAD, stages[writing]);
      }
      loader.queue.commit();
      loader.advance();
      writing = reading, reading = reading + 1 < STAGES ? reading + 1 : 0;
    }
    fragment.accumulate(loaded);
    if constexpr (WARPS_K > 1) {
      // The sums overwrite the stages, so the host gives each block only one tile.
      loader.queue.wait<0>();
      fragment.reduce(get_shared_memory());
    }
    fragment.run_epilogue();
    if (WARPS_K > 1) break;
  }
}
