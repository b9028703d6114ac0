// fp16, bf16 and int8 convolution on Hopper, as a persistent, warp-specialised implicit GEMM: M is
// the output pixels, N the filters, and K the kernel taps times the channels of a channels-last
// input. In int8, each 16-bit element holds two channels, so channel counts here are halved.
//
// One producer thread issues TMA loads into a ring of STAGES shared-memory stages: swizzled im2col
// loads for the input, and bulk copies for the weights. Consumers, each of one or more warpgroups,
// take the block's tiles in turn (ping-pong), so that one consumer's wgmma main loop overlaps the
// others' epilogues. Programmatic dependent launch overlaps the prologue with the previous kernel.
//
// The weight layout is [tap][channel / TILE_K][filter tile], unswizzled, with N permuted so that
// each lane accumulates eight adjacent filters. The macros come from Tile in conv_tma.py.
//
// With TRAINING, the weights change at every step, so TMA reads them as PyTorch stores them and
// permutes N on the way. The epilogue then stores the bare convolution, and sums it for batch norm.
#include "epilogue.cuh"
#include "hopper.cuh"
#include "moments.cuh"

constexpr int TILE_M = 64 * M_TILES * WARPGROUPS, TILE_N = 32 * N_GROUPS;
constexpr int CONSUMER_THREADS = 128 * WARPGROUPS * CONSUMERS;
constexpr int PRODUCER_THREADS = REGISTERS ? 128 : 32;  // setmaxnreg needs a whole warpgroup.

struct ConvArgs {
  TensorMap input, weight_map;  // `weight_map` and `partials` are only for TRAINING.
  Epilogue epilogue;
  const Input* weights;
  float* partials;  // [block / tiles_n][values or squares][filter]
  Divisor tiles_n;
  unsigned tiles;
  int channels, size, stride_y, stride_x, padding;

  __device__ int k_steps() const { return size * size * ((channels + TILE_K - 1) / TILE_K); }
  __device__ unsigned first_pixel(unsigned tile) const { return tiles_n.divide(tile) * TILE_M; }
  __device__ unsigned first_filter(unsigned tile) const {
    return (tile - tiles_n.divide(tile) * tiles_n.value) * TILE_N;
  }
};

struct Shared {
  struct Stage {
    Input a[TILE_M * TILE_K], b[TILE_N * TILE_K];
  } stages[STAGES];
  Barrier full[STAGES], empty[STAGES], turns[CONSUMERS];
};

// A position in the ring of stages. `phase` is the mbarriers' parity, which flips on every lap.
struct PipelineState {
  unsigned stage, phase;
  __device__ static PipelineState at(unsigned step) { return {step % STAGES, step / STAGES % 2}; }
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

__device__ inline void run_producer(const ConvArgs& args, Shared& shared) {
  PipelineState next = {};
  for (unsigned tile = blockIdx.x; tile < args.tiles; tile += gridDim.x) {
    const Pixel first = args.epilogue.pixels[args.first_pixel(tile)];
    const int top = first.row * args.stride_y - args.padding;
    const int left = first.column * args.stride_x - args.padding;
    const Input* weights = args.weights + args.first_filter(tile) * TILE_K;
    int ky = 0, kx = 0, channel = 0;
    for (int step = args.k_steps(); step > 0; step--, next.advance()) {
      auto& stage = shared.stages[next.stage];
      Barrier& full = shared.full[next.stage];
      shared.empty[next.stage].wait(next.phase ^ 1);
      full.arrive_expect_tx(sizeof stage);
      args.input.load_im2col(stage.a, full, first.image, top, left, channel, ky, kx);
      if constexpr (TRAINING) {
        const int k = (ky * args.size + kx) * args.channels + channel;
        args.weight_map.load_weights(stage.b, full, k, args.first_filter(tile) / 32);
      } else {
        load_bulk(stage.b, full, weights, sizeof stage.b);
      }
      weights += args.tiles_n.value * TILE_N * TILE_K;
      if ((channel += TILE_K) >= args.channels) channel = 0, kx++;
      if (kx == args.size) kx = 0, ky++;
    }
  }
}

// One lane's fragment of an output tile: its accumulators and its residuals.
struct Fragment {
  const Epilogue& epilogue;
  const unsigned first_pixel, first_filter;
  Sum sums[M_TILES][16 * N_GROUPS];
  Packed8<Residual> residuals[2 * M_TILES][N_GROUPS];

  __device__ unsigned index(int row) const { return first_pixel + row / 2 * 64 + row % 2 * 8; }
  __device__ Sum& sum(int row, int group, int filter) {
    return sums[row / 2][16 * group + filter / 2 * 4 + row % 2 * 2 + filter % 2];
  }

  // Sets the accumulators to the bias, and loads the residuals early to hide their latency.
  __device__ void init() {
#pragma unroll
    for (int group = 0; group < N_GROUPS; group++) {
      const Sum* initial_sums = epilogue.initial_sums + first_filter + 32 * group;
      const auto bias = TRAINING ? Vec<Sum, 8>{} : load_const8(initial_sums);
#pragma unroll
      for (int row = 0; row < 2 * M_TILES; row++) {
#pragma unroll
        for (int i = 0; i < 8; i++) sum(row, group, i) = bias[i];
        const Pixel pixel = epilogue.pixels[min(index(row), epilogue.pixels.count - 1)];
        residuals[row][group] = epilogue.load_residual(pixel, first_filter + 32 * group);
      }
    }
  }

  __device__ Vec<Sum, 8> get_sums(int row, int group) {
    Vec<Sum, 8> vec8;
#pragma unroll
    for (int i = 0; i < 8; i++) vec8[i] = sum(row, group, i);
    return vec8;
  }

  __device__ void run_epilogue() {
    // An int8 layer converts all rows of a group together, so that it loads their scales only once.
    Vec<float, 8> z[2 * M_TILES][N_GROUPS];
#pragma unroll
    for (int group = 0; group < N_GROUPS; group++)
#pragma unroll
      for (int row = 0; row < 2 * M_TILES; row++)
        z[row][group] = epilogue.to_floats(first_filter + 32 * group, get_sums(row, group));
#pragma unroll
    for (int row = 0; row < 2 * M_TILES; row++) {
      if (index(row) >= epilogue.pixels.count) return;
      const Pixel pixel = epilogue.pixels[index(row)];
#pragma unroll
      for (int group = 0; group < N_GROUPS; group++)
        epilogue.activate_and_store(pixel, first_filter + 32 * group, z[row][group],
                                    residuals[row][group]);
    }
  }

  // Batch norm sees the rounded outputs, so those are what is summed.
  __device__ void store_and_sum(Moments<N_GROUPS>& moments) {
#pragma unroll
    for (int group = 0; group < N_GROUPS; group++) {
      float parts[8][2] = {};
#pragma unroll
      for (int row = 0; row < 2 * M_TILES; row++) {
        if (index(row) >= epilogue.pixels.count) continue;
        const auto z = epilogue.to_floats(first_filter + 32 * group, get_sums(row, group));
        const auto rounded = epilogue.out_quantization.quantize<Output>(z);
        const auto at = (unsigned long long)index(row) * epilogue.filters + first_filter;
        *(Packed8<Output>*)(epilogue.out.data + at + 32 * group) = rounded;
#pragma unroll
        for (int i = 0; i < 8; i++) parts[i][0] += rounded[i], parts[i][1] += rounded[i] * rounded[i];
      }
      moments.add(group, parts);
    }
  }
};

__device__ inline void run_consumer(const ConvArgs& args, Shared& shared, unsigned warpgroup) {
  const unsigned consumer = warpgroup / WARPGROUPS;
  const unsigned first_row = warpgroup % WARPGROUPS * 64 * M_TILES;
  const unsigned lane = threadIdx.x % 32, row = first_row + threadIdx.x % 128 / 32 * 16 + lane / 4;
  const int steps = args.k_steps();
  Moments<N_GROUPS> moments;
  for (unsigned turn = consumer, tile; (tile = blockIdx.x + turn * gridDim.x) < args.tiles;
       turn += CONSUMERS) {
    Fragment fragment{args.epilogue, args.first_pixel(tile) + row,
                      args.first_filter(tile) + lane % 4 * 8};
    fragment.init();
    // Consumers must enter the main loop in order. An mbarrier's phase is only one bit, so a
    // consumer that ran ahead could take an earlier tile's data to be its own.
    if (CONSUMERS > 1 && turn > 0) shared.turns[consumer].wait((turn - 1) / CONSUMERS % 2);

    PipelineState next = PipelineState::at(turn * steps);
    unsigned in_use = 0;
    fence_registers(fragment.sums);
    for (int step = 0; step < steps; step++, next.advance()) {
      const auto& stage = shared.stages[next.stage];
      shared.full[next.stage].wait(next.phase);
      wgmma_fence();
#pragma unroll
      for (int m = 0; m < M_TILES; m++)
        wgmma_async<TILE_K, TRAINING>(fragment.sums[m], stage.a + (first_row + 64 * m) * TILE_K,
                                      stage.b);
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0 && lane == 0) shared.empty[in_use].arrive();
      in_use = next.stage;
    }
    if (CONSUMERS > 1 && lane == 0) shared.turns[(consumer + 1) % CONSUMERS].arrive();
    wgmma_wait<0>();
    fence_registers(fragment.sums);
    if (lane == 0) shared.empty[in_use].arrive();
    if constexpr (TRAINING) fragment.store_and_sum(moments);
    else fragment.run_epilogue();
  }
  if constexpr (TRAINING) {
    constexpr int WARPS = CONSUMER_THREADS / 32;
    const unsigned filters = args.epilogue.filters, part = args.tiles_n.divide(blockIdx.x);
    float* out = args.partials + 2 * part * filters + args.first_filter(blockIdx.x);
    sync_first_warps<WARPS>();  // After this, no warp reads the stages, so they can hold the sums.
    moments.template store<WARPS>(out, filters, (float*)shared.stages);
  }
}

extern "C" __global__ void __launch_bounds__(CONSUMER_THREADS + PRODUCER_THREADS, BLOCKS_PER_SM)
    convolve(const __grid_constant__ ConvArgs args) {
  Shared& shared = *(Shared*)get_shared_memory();
  launch_dependents();
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(4 * WARPGROUPS);
  }
  if (threadIdx.x < CONSUMERS) shared.turns[threadIdx.x].init(4 * WARPGROUPS);
  if (threadIdx.x == CONSUMER_THREADS) args.input.prefetch();
  sync_with_async_proxy();

  if (const unsigned warp = get_warp_index(); warp >= CONSUMER_THREADS / 32) {
    if constexpr (REGISTERS) decrease_registers<40>();
    wait_for_previous_kernels();
    if (warp == CONSUMER_THREADS / 32 && elect_one()) run_producer(args, shared);
  } else {
    if constexpr (REGISTERS) increase_registers<REGISTERS>();
    const unsigned weight_bytes = args.k_steps() * args.tiles_n.value * sizeof shared.stages->b;
    if (!TRAINING) prefetch_across_grid(args.weights, weight_bytes, CONSUMER_THREADS);
    wait_for_previous_kernels();
    run_consumer(args, shared, warp / 4);
  }
}
